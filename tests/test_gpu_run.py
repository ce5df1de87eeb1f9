"""`make gpu`, without a GPU."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

import gpu_run
from ckv.main import cli
from gpu_run import ROOT, Part, run_stages

USUAL = {
    *("click", "grpcio", "jinja2", "matplotlib", "numba", "numpy", "prometheus-client", "protobuf"),
    *("safetensors", "scipy", "torch", "tqdm", "uvloop"),
}
"""What gpu_run.py says the machine must have."""


def make_gpu(out, *settings, **environment):
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"OUT={out}", *settings]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def test_it_goes_on_past_a_failure_and_a_hang_and_keeps_the_rest(tmp_path):
    stages = [
        [
            Part("broken", """-c 'exit("the cause")'""", 60),
            Part("hung", "-c 'import time; time.sleep(99)'", 0.2),
        ],
        [Part("good", """-c 'print(\"[1]\")'""", 60)],
    ]
    assert not run_stages(stages, tmp_path, {})
    report = json.loads((tmp_path / "report.json").read_text())
    assert [record["status"] for record in report.values()] == ["failed", "timed out", "passed"]
    assert report["good"]["result"] == [1] and "\nthe cause" in (tmp_path / "log.txt").read_text()
    assert run_stages(stages[1:], tmp_path, {})
    assert not run_stages(stages[1:], tmp_path, {}, seconds=0)


def test_its_commands_parse():
    commands = [shlex.split(part.arguments)[1:] for stage in gpu_run.stages() for part in stage]
    ours = [command[1:] for command in commands if command[0] == "ckv"]
    for name, *arguments in ours:
        assert cli.get_command(None, name).make_context(name, arguments).params["as_json"]
    assert len(ours) == len(commands) - 2


def test_the_wheels_are_all_the_dependencies_that_the_machine_may_lack():
    def names(requirements):
        return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}

    needed = names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    only_for_http = {"connectrpc", "protobuf-py", "uvicorn"}
    assert needed - USUAL - only_for_http == names(gpu_run.WHEELS.values())


@pytest.mark.long
def test_it_refuses_to_run_without_a_gpu_and_runs_on_the_pretend_one(tmp_path):
    pytest.importorskip("triton")
    from pretend_gpu import environment

    assert "no torch that sees a GPU" in make_gpu(tmp_path, CUDA_VISIBLE_DEVICES="").stderr
    done = make_gpu(tmp_path, "PARTS=rank", "BENCH_FLAGS=--window 20 --seconds 0.01", **environment())
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["rank"]["result"]["machine"]["gpu"]
