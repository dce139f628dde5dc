"""Keeps tasks from repeating each other's random numbers."""

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest, xxh3_128_intdigest

from scaler.lru import LruCache
from scaler.serialization.type_cache import cache_by_type

MAX_TRACKED_GENERATORS = 4096


class _GlobalGenerator(NamedTuple):
    module_name: str
    attribute: str
    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object]


_GLOBAL_GENERATORS = (
    _GlobalGenerator("random", "_inst", lambda each: each.getstate(), lambda each, state: each.setstate(state)),
    _GlobalGenerator(
        "numpy.random.mtrand", "_rand", lambda each: each.get_state(False), lambda each, state: each.set_state(state)
    ),
    _GlobalGenerator(
        "torch", "default_generator", lambda each: each.get_state(), lambda each, state: each.set_state(state)
    ),
)
_GENERATOR_TYPES = {
    ("random", "Random"): "python",
    ("random", "SystemRandom"): None,
    ("numpy.random.bit_generator", "BitGenerator"): "numpy",
    ("numpy.random.mtrand", "RandomState"): "numpy legacy",
    ("torch._C", "Generator"): "torch",
}

_origins: LruCache[int, tuple[object, int]] = LruCache(MAX_TRACKED_GENERATORS)  # by the id of the generator


@cache_by_type
def get_generator_family(cls: type) -> str | None:
    """Return the library of `cls` if it is a random generator's type, else None."""
    names = ((base.__module__, base.__name__) for base in cls.__mro__)
    return next((_GENERATOR_TYPES[name] for name in names if name in _GENERATOR_TYPES), None)


def find_global_generator(generator: object) -> tuple[str, str] | None:
    """Return (module name, attribute) if `generator` is a library's global generator."""
    for description, candidate in _list_global_generators():
        if generator is candidate:
            return description.module_name, description.attribute
        if generator is getattr(candidate, "_bit_generator", None):
            return description.module_name, f"{description.attribute}._bit_generator"
    return None


def find_generators(objects: Iterable[object]) -> list[Any]:
    """Return the user's own random generators among `objects`."""
    objects = list(objects)
    generator_types = set(filter(get_generator_family, set(map(type, objects))))
    if not generator_types:
        return []
    return [obj for obj in objects if type(obj) in generator_types and not find_global_generator(obj)]


def get_stream_origin(generator: object, submission_index: int) -> int:
    """Return the index of the first submission that reached `generator`, which is `submission_index` for a new one.

    Streams are numbered from there, so seeding a new generator reproduces the results of an earlier, equal one.
    """
    entry = _origins.get(id(generator)) or _origins.put(id(generator), (generator, submission_index))
    _origins.evict()
    return entry[1]


class Stream:
    """Reseeds `generator` for each task, from its present state and the task's submission index less `origin`."""

    def __init__(self, generator: Any, origin: int) -> None:
        self._generator = generator
        self._origin = origin
        self._family = get_generator_family(type(generator))
        read_state = _STATE_READERS[self._family]
        self._seed = xxh3_128_digest(pickle.dumps(read_state(generator)))

    def derive(self, submission_index: int) -> None:
        generator = self._generator
        seed = xxh3_128_intdigest(self._seed + str(submission_index - self._origin).encode())
        match self._family:
            case "python":
                sys.modules["random"].Random.seed(generator, seed)
            case "numpy":
                generator.__setstate__(type(generator)(seed).__getstate__())
            case "numpy legacy":  # its bit generator has a stream of its own, but it caches one normal variate
                generator.set_state(generator.get_state(False) | {"has_gauss": 0})
            case "torch":
                generator.manual_seed(seed % 2**63)


_STATE_READERS: dict[str | None, Callable[[Any], object]] = {
    "python": lambda generator: sys.modules["random"].Random.getstate(generator),
    "numpy": attrgetter("state"),
    "numpy legacy": lambda _: None,
    "torch": lambda generator: bytes(generator.get_state().tolist()),
}


def reseed_global_generators() -> None:
    """Seed the global generator of each imported library from the operating system's entropy."""
    for _, generator in _list_global_generators():
        generator.seed()


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Undo any seeding of the libraries' global generators within the block."""
    states = {description: description.get_state(generator) for description, generator in _list_global_generators()}
    try:
        yield
    finally:
        for description, generator in _list_global_generators():
            if description in states:
                description.set_state(generator, states[description])
            else:
                generator.seed()


def _list_global_generators() -> Iterator[tuple[_GlobalGenerator, Any]]:
    for description in _GLOBAL_GENERATORS:
        if generator := getattr(sys.modules.get(description.module_name), description.attribute, None):
            yield description, generator
