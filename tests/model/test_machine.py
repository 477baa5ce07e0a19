import pytest

from eagle3_mla.model.machine import free_host_memory


@pytest.mark.parametrize(
    ("entry", "mount", "limit", "used"),
    [
        ("0:", "sys/fs/cgroup", "memory.max", "anon"),
        ("4:memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_a_job_above_this_process_bounds_the_free_memory(tmp_path, entry, mount, limit, used):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"7:cpu:/other\n{entry}:/job/step\n")
    for group, value in (("job/step", "max"), ("job", "5000")):
        (tmp_path / mount / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / mount / group / limit).write_text(f"{value}\n")
        (tmp_path / mount / group / "memory.stat").write_text(f"file 3000\n{used} 1200\n")
    assert free_host_memory(tmp_path) == 3800
    assert free_host_memory(tmp_path / "no-cgroups") > 1e6
