"""Explains to users why no worker can run their tasks."""

from collections.abc import Iterable

from scaler.protocol.values import FUNCTION_RUNTIME
from scaler.scheduler.core.state import TaskRequirements, WorkerClass
from scaler.spelling import find_closest_name

MAX_LISTED_NAMES = 5


def explain_no_worker(requirements: TaskRequirements, worker_classes: Iterable[WorkerClass]) -> str:
    """Return the first part of `requirements` that no in-service worker of `worker_classes` satisfies."""
    tags, runtime = requirements.tags, requirements.runtime
    candidates = [worker_class for worker_class in worker_classes if worker_class.worker_count]
    if not candidates:
        return f"no worker is connected{f', and they need {_format_names(tags)}' if tags else ''}"
    known_tags = frozenset().union(*(candidate.tags for candidate in candidates))
    if unknown_tags := [tag for tag in tags if tag not in known_tags]:
        return "no worker has the tag " + " or ".join(_format_with_suggestion(tag, known_tags) for tag in unknown_tags)
    if not (candidates := [candidate for candidate in candidates if candidate.tags.issuperset(tags)]):
        return f"no one worker has all of {_format_names(tags)}"
    if not (runtime_matches := [candidate for candidate in candidates if runtime in candidate.runtimes]):
        runtimes = sorted({each for candidate in candidates for each in candidate.runtimes})
        if runtime.startswith(FUNCTION_RUNTIME):
            names = [each.removeprefix(FUNCTION_RUNTIME) for each in runtimes if each.startswith(FUNCTION_RUNTIME)]
            name = runtime.removeprefix(FUNCTION_RUNTIME)
            return f"no worker offers the function {_format_with_suggestion(name, names)}"
        prefix = runtime.partition(":")[0] + ":"
        similar_runtimes = [each for each in runtimes if each.startswith(prefix)] or runtimes
        return f"they need {runtime!r}, and the workers have {_format_names(similar_runtimes[:MAX_LISTED_NAMES])}"
    reserved_tags = sorted({tag for candidate in runtime_matches for tag in candidate.reserved_for})
    return f"the workers that could run them are reserved for {_format_names(reserved_tags[:MAX_LISTED_NAMES])}"


def _format_with_suggestion(name: str, known_names: Iterable[str]) -> str:
    suggestion = find_closest_name(name, known_names)
    return f"{name!r} (the nearest known is {suggestion!r})" if suggestion else repr(name)


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
