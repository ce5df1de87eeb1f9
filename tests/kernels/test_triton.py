"""Triton without a GPU. The interpreter and the compiler each need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernel_cases import CASES, check_backend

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


def test_the_kernels_compile_for_sm_90(tmp_path):
    compiled = run("import triton_compile; triton_compile.main()", TRITON_CACHE_DIR=str(tmp_path))
    assert set(compiled.split()) >= {"weigh_entries", "attend_vectors", "expand"}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_match_the_reference_on_a_gpu(name):
    check_backend(name, "triton", "cuda")
