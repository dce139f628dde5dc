"""Payloads that need no context, since they embed the definitions that their reader may lack. Results are such."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from scaler.errors import ScalerError, SerializationError
from scaler.serialization import named, reconstructors
from scaler.serialization.capture import Capturer
from scaler.serialization.context import encode
from scaler.serialization.payloads import Payload
from scaler.serialization.pickler import DeferredCall, Pickler
from scaler.serialization.reachability import Dependencies
from scaler.serialization.references import HandleCollector, refuse_reference

BASIC_TYPES = frozenset({int, float, bool, str, type(None)})  # their pickles need no `Pickler`

_idle_picklers: list[Pickler] = []


def dump_self_contained(
    obj: object, adopt: Callable[[Any], Any] = refuse_reference, description: str = "the object"
) -> tuple[Payload, tuple[Any, ...]]:
    """Return the payload of `obj`, and the handles that `adopt` returned for the futures and references in it."""
    if type(obj) in BASIC_TYPES:
        return pickle.dumps(obj, 5), ()
    if type(obj) is named.EncodedPayload:
        return bytes(obj), ()
    try:
        pickler = _idle_picklers.pop()
    except IndexError:
        pickler = Pickler(is_self_contained=True)
    try:
        with HandleCollector(adopt) as collector:
            payload = pickler.dump_payload(obj, _dump_preamble)
    except ScalerError:
        raise
    except Exception as error:
        raise make_serialization_error(description, error) from error
    pickler.reset()
    _idle_picklers.append(pickler)
    return payload, collector.take_handles()


def make_serialization_error(description: str, cause: Exception) -> SerializationError:
    return SerializationError(f"{description} cannot be serialized: {type(cause).__name__}: {cause}")


def _dump_preamble(dependencies: Dependencies) -> bytes:
    """Return a pickle that installs `dependencies`, and leaves them on the unpickler's stack to keep them alive.

    It uses no memo, so that the indexes in the pickle that follows it stay valid.
    """
    context = Capturer(is_self_contained=True).capture(dependencies).context
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.fast = True
    pickler.dump(DeferredCall(reconstructors.install_embedded, encode(context), list(dependencies)))
    return file.getvalue()[:-1] + pickle.NONE  # in place of STOP, which the frame's length counts
