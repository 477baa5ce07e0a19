import pytest

from eagle3_mla.model.machine import Machine, Memory, free_host_memory


def test_a_need_must_fit_the_gpu_and_the_host_or_without_a_gpu_the_host_alone():
    needs = [Memory(80, 170), Memory(95, 0), Memory(0, 190), Memory(80, 90)]
    assert [Machine(100, 200).holds(need) for need in needs] == [True, False, False, True]
    assert [Machine(None, 200).holds(need) for need in needs] == [False, True, False, True]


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
