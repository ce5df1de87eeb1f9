"""Triton without a GPU. The interpreter and the compiler each need a process of their own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_cases import CASES

pytest.importorskip("triton")

TESTS = Path(__file__).parents[1]
OLDEST_TRITON = TESTS.parent / ".venv-triton-3.6"  # That of torch 2.11, the oldest that we accept.


def run(script, *folders, **environment):
    path = os.pathsep.join(map(str, [*folders, TESTS, os.environ.get("PYTHONPATH", "")]))
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": path} | environment,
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


def test_the_tests_take_the_triton_of_the_images_torch():
    root = TESTS.parent
    [release] = set(re.findall(r"torch==([\d.]+)", (root / "Dockerfile").read_text()))
    makefile = (root / "Makefile").read_text()
    assert f"TORCH ?= torch=={release}\n" in makefile
    assert re.search(rf"TRITON = .*torch=={release},.*triton==", makefile)


@pytest.mark.long
@pytest.mark.parametrize("oldest", [False, True], ids=["installed", "3.6"])
def test_every_shipped_shape_compiles_for_sm_90_without_a_spill(oldest):
    if oldest and not OLDEST_TRITON.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("make test-long installs Triton 3.6")
    output = run("import triton_compile as t; t.main(t.SHAPES)", *[OLDEST_TRITON] * oldest)
    launches = [json.loads(line) for line in output.splitlines()]
    assert not oldest or launches[0]["triton"].startswith("3.6.")
    assert {x["kernel"] for x in launches} == {"weigh_entries", "attend_vectors", "expand", "write_codes"}
    assert not [x for x in launches if x["spilled_bytes"] or x["shared_bytes"] > 48 * 1024]
    # A program for each head, with its own one-hot masks, takes over 400,000.
    reference = launches[0]
    assert (reference["shape"], reference["kernel"]) == ("reference", "weigh_entries")
    assert 10_000 < reference["instructions"] < 40_000
