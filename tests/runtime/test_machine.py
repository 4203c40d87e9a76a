"""The default thread count and memory budget, on copies of the files that containers have."""

import os

import pytest

from kernelserve.runtime.machine import usable_cpus, usable_memory


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


def lay_out(root, membership, files):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


CASES = {
    "no cgroups": ("", {}, 8),
    "v2 unlimited": ("0::/", {"cpu.max": "max 100000"}, 8),
    "v2 container": ("0::/", {"cpu.max": "300000 100000"}, 3),
    "v2 other period": ("0::/", {"cpu.max": "100000 50000"}, 2),
    "v2 above the affinity": ("0::/", {"cpu.max": "6400000 100000"}, 8),
    "v2 fraction": ("0::/", {"cpu.max": "250000 100000"}, 2),
    "v2 below one": ("0::/", {"cpu.max": "10000 100000"}, 1),
    "v2 stricter parent": (
        "0::/pod/app",
        {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"},
        2,
    ),
    "v1 unlimited": ("3:cpu,cpuacct:/", version_1("cpu,cpuacct", -1), 8),
    "v1 host path": ("4:cpuset:/\n3:cpu,cpuacct:/docker/f00", version_1("cpu,cpuacct", 300000), 3),
    "v1 names swapped": ("3:cpuacct,cpu:/", version_1("cpu", 200000), 2),
    "v1 beside v2": ("1:cpu:/job\n0::/job", version_1("cpu/job", 400000), 4),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CASES.values(), ids=CASES)
def test_threads_follow_the_affinity_and_the_quota(
    tmp_path, monkeypatch, membership, files, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert usable_cpus(lay_out(tmp_path, membership, files)) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 9000),
        ("0::/", {"memory.max": "max\n"}, 9000),
        ("0::/", {"memory.max": "4096\n"}, 4096),
        ("0::/pod/app", {"pod/memory.max": "2048", "pod/app/memory.max": "max"}, 2048),
        ("5:memory:/docker/f00", {"memory/memory.limit_in_bytes": "8192"}, 8192),
        ("5:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, 9000),
    ],
)
def test_memory_follows_the_machine_and_the_cgroup(
    tmp_path, monkeypatch, membership, files, expected
):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 90, "SC_PAGE_SIZE": 100}.get)
    assert usable_memory(lay_out(tmp_path, membership, files)) == expected
