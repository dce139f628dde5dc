"""A task's CPU time and memory peak are its own."""

from scaler.worker.process import profiler as module


def test_only_a_task_that_follows_closely_counts_from_the_last_ones_end(monkeypatch):
    now = cpu = 100.0
    monkeypatch.setattr(module, "perf_counter", lambda: now)
    monkeypatch.setattr(module, "get_process_usage", lambda: (cpu, 7))
    profiler, cpu_times = module.Profiler(), []
    for pause, cpu_in_pause in [(0, 0), (0, 0.25), (10, 5)]:
        now, cpu = now + pause, cpu + cpu_in_pause
        profiler.start(False)
        now, cpu = now + 2, cpu + 1
        profile = profiler.stop()
        assert (profile.duration_s, profile.memory_peak) == (2, 7)
        cpu_times.append(profile.cpu_time_s)
    assert cpu_times == [1, 1.25, 1]


def test_an_early_reset_of_the_peak_serves_one_task_that_follows_closely(monkeypatch):
    now, resets = 100.0, []
    monkeypatch.setattr(module, "perf_counter", lambda: now)
    monkeypatch.setattr(module, "reset_peak_memory", lambda: resets.append(now))
    profiler, resets_at_start = module.Profiler(), []
    for is_prepared, pause in [(True, 0), (True, 0), (False, 0), (True, 10)]:
        if is_prepared:
            profiler.prepare()
        now += pause
        resets.clear()
        profiler.start(True)
        resets_at_start.append(len(resets))
        profiler.stop()
    assert resets_at_start == [1, 0, 1, 1]
