"""Threads follow a container's quota, and --threads."""

import sys

import pytest

from imkern.runtime import container
from tests.judging import run_python

UNSET = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"))


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "6400000 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/docker/abc",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_quota_is_read_from_either_version(membership, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": membership, "memory.max": "4096"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(container, "_ROOT", tmp_path)
    monkeypatch.setattr(container, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64))
    assert (container.cpu_quota(), container.memory_limit()) == (cores, 4096)


def test_the_kernels_follow_the_quota_unless_a_number_was_chosen():
    script = """if True:
        import os, torch
        from imkern.runtime import container
        os.sched_getaffinity = lambda process: range(8)
        container.cpu_quota = lambda: 2
        torch.set_num_interop_threads(8)  # with the next line, as on a host with eight cores
        for threads in 5, 8:
            torch.set_num_threads(threads), container.follow_quota.cache_clear()
            print(container.threads())
    """
    assert run_python("-c", script, **UNSET).split() == ["5", "2"]


@pytest.mark.parametrize(("quota", "words"), [(None, ["--threads", "1"]), (1, [])])
def test_a_command_takes_threads_or_follows_the_quota(quota, words):
    script = f"""if True:
        from imkern.cli import container, doctor, main
        container.cpu_quota = lambda: {quota}
        doctor.run = lambda args: print(__import__("torch").get_num_threads())
        main(["doctor", *{words}])
    """
    assert run_python("-c", script, **UNSET) == "1\n"


@pytest.mark.parametrize(
    ("variable", "quota", "expected"),
    [("", None, 4), ("", 3, 3), ("7", 3, 7), ("6,2", None, 6), ("0", None, 4), ("many", None, 4)],
)
def test_threads_without_torch(variable, quota, expected, tmp_path, monkeypatch):
    for number in range(8):  # two hardware threads for each core
        (folder := tmp_path / f"cpu{number}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}\n")
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(8))
    monkeypatch.setattr(container, "_PROCESSORS", tmp_path)
    monkeypatch.setattr(container, "cpu_quota", lambda: quota)
    monkeypatch.setattr(container, "_cores", container._cores.__wrapped__)
    assert container.threads() == expected
