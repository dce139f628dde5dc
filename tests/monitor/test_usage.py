import pytest

from scaler.system import machine, usage


@pytest.mark.parametrize(
    ("membership", "directory", "files"),
    [
        ("0::/job/step", "job", {"max": "4096", "current": "3000", "stat": "anon 1\ninactive_file 1000"}),
        (
            "4:memory:/job/step",
            "memory/job",
            {"limit_in_bytes": "4096", "usage_in_bytes": "3000", "stat": "inactive_file 1\ntotal_inactive_file 1000"},
        ),
    ],
)
def test_cgroup_memory_usage_excludes_reclaimable_cache(tmp_path, monkeypatch, membership, directory, files):
    (tmp_path / directory / "step").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / directory / f"memory.{name}").write_text(text)
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(usage, "_find_effective_limit", usage._find_effective_limit.__wrapped__)
    assert usage.get_memory_usage() == (2000, 4096)
