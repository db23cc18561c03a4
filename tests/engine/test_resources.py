import pytest

from batchgen.engine.resources import core_limit, free_memory

V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max",
    "sys/fs/cgroup/pod/job/memory.current": "100",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "9000",
    "sys/fs/cgroup/pod/memory.current": "5000",
    "sys/fs/cgroup/pod/memory.stat": "anon 4000\ninactive_file 1000\n",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_a_containers_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (free_memory(tmp_path), core_limit(tmp_path)) == (5000, 3)


def test_no_container_means_the_whole_machine(tmp_path):
    assert free_memory(tmp_path) > 1 << 20 and core_limit(tmp_path) is None
