"""Reading the host's memory from trees laid out as Linux's."""

import os

import pytest

from finback.core.units import GIB
from finback.hardware.host import available_bytes, bytes_held_in_ram, cores

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.fixture(autouse=True)
def made_up_machine(tmp_path, monkeypatch):
    monkeypatch.setattr("finback.hardware.host.ROOT", tmp_path)


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({}, 100),
        (
            {
                "proc/self/cgroup": "0::/box/job",
                f"{V2}/box/job/memory.max": "max",
                f"{V2}/box/job/memory.current": GIB,
                f"{V2}/box/memory.max": 64 * GIB,
                f"{V2}/box/memory.current": 60 * GIB,
                f"{V2}/box/memory.stat": f"shmem {GIB}\ninactive_file {2 * GIB}\nactive_file {GIB}",
            },
            7,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/outside/the/container\n0::/",
                f"{V1}/memory.limit_in_bytes": 16 * GIB,
                f"{V1}/memory.usage_in_bytes": 6 * GIB,
                f"{V1}/memory.stat": f"inactive_file {GIB}\ntotal_inactive_file {2 * GIB}",
            },
            12,
        ),
    ],
    ids=["no limit", "a parent's limit", "a container's limit under version 1"],
)
def test_available_memory_is_within_every_limit_and_includes_page_cache(tmp_path, files, gib):
    lay_out(tmp_path, {"proc/meminfo": f"MemAvailable:   {100 * GIB // 1024} kB"} | files)
    assert available_bytes() == gib * GIB


@pytest.mark.parametrize(("kind", "held"), [("tmpfs", 5), ("ext4", 0)])
def test_only_a_file_in_tmpfs_already_holds_its_memory(tmp_path, kind, held):
    model = tmp_path / "model.gguf"
    model.write_bytes(b"12345")
    device = f"{os.major(model.stat().st_dev)}:{os.minor(model.stat().st_dev)}"
    mounts = f"25 1 999:1 / /run rw - tmpfs tmpfs rw\n31 1 {device} / /m rw shared:4 - {kind} x rw"
    lay_out(tmp_path, {"proc/self/mountinfo": mounts})
    assert bytes_held_in_ram(model) == held


def test_the_threads_of_a_core_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    assert cores() == 3
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    lay_out(tmp_path, {name.format(cpu): ("0,2", "1,3")[cpu % 2] for cpu in range(4)})
    assert cores() == 2


def quota_of_version_1(quota):
    return {f"{V2}/cpu/cpu.cfs_quota_us": quota, f"{V2}/cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/box", f"{V2}/box/cpu.max": "max 100000\n"}, 64),
        ({"proc/self/cgroup": "0::/box/job", f"{V2}/box/cpu.max": "350000 100000\n"}, 4),
        ({"proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/box", **quota_of_version_1(50000)}, 1),
        ({"proc/self/cgroup": "1:cpu:/", **quota_of_version_1(-1)}, 64),
    ],
    ids=["no quota", "a parent's quota", "version 1", "no quota under version 1"],
)
def test_a_cpu_quota_counts_as_so_many_cores(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    lay_out(tmp_path, files)
    assert cores() == expected
