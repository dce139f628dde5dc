"""Measures each task's profile. A system call costs as much as a small task, so it makes few."""

from time import perf_counter

from scaler.protocol.values import Profile
from scaler.system.memory import reset_peak_memory
from scaler.system.usage import get_process_usage

# A task that follows another this closely counts its CPU time and its memory peak from that one's end.
MAX_GAP_SECONDS = 0.0005


class Profiler:
    def __init__(self) -> None:
        self._started_at = self._ended_at = self._cpu_seconds = 0.0
        self._measures_own_peak = self._is_peak_reset = False

    def prepare(self) -> None:
        """Reset the memory peak while the process is idle, if the next task will probably need that."""
        if self._measures_own_peak:
            reset_peak_memory()
            self._is_peak_reset = True

    def start(self, measures_own_peak: bool) -> None:
        self._started_at = perf_counter()
        if self._started_at - self._ended_at > MAX_GAP_SECONDS:
            self._cpu_seconds, self._is_peak_reset = get_process_usage()[0], False
        if measures_own_peak and not self._is_peak_reset:
            reset_peak_memory()
        self._measures_own_peak, self._is_peak_reset = measures_own_peak, False

    def stop(self) -> Profile:
        self._ended_at, start_cpu_seconds = perf_counter(), self._cpu_seconds
        self._cpu_seconds, peak_bytes = get_process_usage()
        return Profile(self._ended_at - self._started_at, peak_bytes, self._cpu_seconds - start_cpu_seconds)
