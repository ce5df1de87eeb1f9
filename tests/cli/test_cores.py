import os
import subprocess
import sys

import pytest

from ckv_models.cores import cpu_quota


@pytest.mark.parametrize(
    "groups, files, cores",
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        (
            "5:memory:/x\n4:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (None, {}, None),
    ],
)
def test_a_containers_quota_is_found(tmp_path, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_torch_obeys_the_quota_and_does_not_spin():
    script = """
import ckv.main, ckv_models.cores
ckv_models.cores.cpu_quota = lambda: 1
ckv.main.cli = lambda **_: print(__import__("torch").get_num_threads())
ckv.main.main()"""
    variables = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    variables["OMP_DISPLAY_ENV"] = "verbose"
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert result.stdout == "1\n" and "GOMP_SPINCOUNT = '1000'" in result.stderr
