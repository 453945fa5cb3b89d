import pytest

from prefixq_engine import machine

SYSTEMD = "0::/system.slice/prefixq.service\n"
SLURM = "5:memory:/slurm/job_7/step_0\n4:cpuacct,cpu:/slurm/job_7\n1:name=systemd:/other\n0::/\n"
DOCKER = "5:memory:/docker/abc/inner\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(memberships, files):
        monkeypatch.setattr(machine, "CGROUP", tmp_path)
        monkeypatch.setattr(machine, "MEMBERSHIPS", tmp_path / "memberships")
        if memberships:
            machine.MEMBERSHIPS.write_text(memberships)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return write


@pytest.mark.parametrize(
    ("memberships", "files", "cores"),
    [
        (None, {"cpu.max": "150000 100000"}, 2),
        ("0::/\n", {"cpu.max": "max 100000"}, None),
        (None, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        (None, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (SYSTEMD, {"system.slice/prefixq.service/cpu.max": "400000 100000", "user.slice/cpu.max": "1 100000"}, 4),
        (SYSTEMD, {"system.slice/prefixq.service/cpu.max": "400000 100000", "system.slice/cpu.max": "2000 1000"}, 2),
        (SLURM, {"cpu/slurm/job_7/cpu.cfs_quota_us": "500000", "cpu/slurm/job_7/cpu.cfs_period_us": "100000"}, 5),
    ],
)
def test_the_lowest_cpu_quota_of_the_process_and_its_ancestors_counts(cgroups, memberships, files, cores):
    cgroups(memberships, files)
    assert machine.cpu_quota() == cores


@pytest.mark.parametrize(
    ("memberships", "files"),
    [
        (None, {"memory.max": "4096"}),
        (SYSTEMD, {"system.slice/prefixq.service/memory.max": "4096", "user.slice/memory.max": "1"}),
        (SYSTEMD, {"system.slice/prefixq.service/memory.max": "max", "system.slice/memory.max": "4096"}),
        (SYSTEMD, {"system.slice/prefixq.service/memory.high": "4096", "memory.max": "8192"}),
        (
            SLURM,
            {
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": "9223372036854771712",
                "memory/slurm/job_7/memory.limit_in_bytes": "4096",
            },
        ),
        (DOCKER, {"memory/memory.limit_in_bytes": "4096"}),
        (DOCKER, {"memory/memory.limit_in_bytes": "8192", "memory/inner/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_lowest_memory_limit_of_the_process_and_its_ancestors_counts(cgroups, memberships, files):
    cgroups(memberships, files)
    assert machine.memory_bytes() == 4096


@pytest.mark.parametrize(("quota", "cores"), [("max", 3), ("200000", 2), ("800000", 3)])
def test_a_cpuset_limits_the_cores_too(cgroups, monkeypatch, quota, cores):
    cgroups("0::/\n", {"cpu.max": f"{quota} 100000"})
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {4, 5, 6}, raising=False)
    assert machine.usable_cores() == cores
