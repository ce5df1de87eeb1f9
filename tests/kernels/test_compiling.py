import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ckv_kernels

SCRIPT = """
import numpy as np
from ckv_kernels.cpu.select import rescore
ones = np.ones((1, 1), "f")
print(rescore(ones, ones, np.array([[0]])).item(), len(rescore.stats.cache_hits))
"""


def test_an_upgrade_that_changes_only_a_helper_is_not_hidden_by_compiled_kernels(tmp_path):
    copy = tmp_path / "ckv_kernels"
    shutil.copytree(Path(ckv_kernels.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))

    def run():
        return subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, text=True).split()

    assert [run(), run()] == [["1.0", "0"], ["1.0", "1"]]
    helper = copy / "cpu" / "simd.py"
    helper.write_text(helper.read_text() + "\n\n@leaf\ndef at(array, offset):\n    return np.float32(3)\n")
    assert run() == ["9.0", "0"]


def elsewhere(tmp_path, cpu, features, *arguments):
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("other_cpus.py"), *arguments]
    return subprocess.check_output(command, env=os.environ | target, text=True)


on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 features")


@on_x86
def test_avx_512_gets_its_own_instruction(tmp_path):
    assembly = elsewhere(tmp_path, "skylake-avx512", "+avx512f,+avx512bw", "wide", "assembly")
    assert [line for line in assembly.splitlines() if "vpmaddubsw" in line and "zmm" in line]


@on_x86
@pytest.mark.long
def test_the_widest_shapes_are_right_even_with_no_instruction_for_bytes(tmp_path):
    assert elsewhere(tmp_path, "ivybridge", "+avx,+f16c", "wide") == "right, with panels of 32\n"
