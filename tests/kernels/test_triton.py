"""Triton without a GPU. The interpreter and the compiler each need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_cases import CASES

pytest.importorskip("triton")

TESTS = Path(__file__).parents[1]


def run(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": str(TESTS)} | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_the_interpreted_kernels_match_the_reference():
    script = "import kernel_cases as k\nfor name in k.CASES: k.check_backend(name, 'triton'); print(name)"
    assert run(script, TRITON_INTERPRET="1").splitlines() == list(CASES)


def test_the_gpu_step_runs_in_the_interpreter_with_padded_batches():
    script = "import device_cases as d\nfor m in d.MODELS: d.check_step(*m, 'cpu', rounds=2); print(m)"
    assert len(run(script, TRITON_INTERPRET="1").splitlines()) == 3


@pytest.mark.long
def test_the_kernels_compile_for_sm_90(tmp_path):
    compiled = run("import triton_compile; triton_compile.main()", TRITON_CACHE_DIR=str(tmp_path))
    assert set(compiled.split()) >= {"weigh_entries", "attend_vectors", "expand", "write_codes"}
