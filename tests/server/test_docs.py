"""The examples in the manual, run as they stand."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from collectivekv import ModelStatus
from collectivekv.v1 import admin_pb2, catalogue_pb2, recommender_pb2
from service_harness import ADMIN, Server, ckv, program, shell, small_bundle, write_recent_log

DOCS = Path(__file__).parents[2] / "docs"


def examples(language, target):
    blocks = re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / "api.md").read_text())
    return "".join(blocks).replace("127.0.0.1:50051", target)


def test_every_rpc_has_an_example():
    modules = (recommender_pb2, catalogue_pb2, admin_pb2)
    services = [service for module in modules for service in module.DESCRIPTOR.services_by_name.values()]
    methods = {f"{service.name}/{method.name}" for service in services for method in service.methods}
    assert set(re.findall(r"(?m)^call (\S+)", examples("sh", ""))) == methods


def test_the_grpcurl_examples_run(server, bundle_path):
    program("grpcurl")
    small_bundle(1).save(bundle_path.with_name("tuesday"))
    script = examples("sh", server.target)
    result = subprocess.run(
        ["sh", "-ec", script], env=os.environ | {"ADMIN": ADMIN}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert '"unscored": true' in result.stdout and '"error"' not in result.stdout


def test_the_python_example_runs(server, capsys):
    exec(examples("python", server.target), {})
    assert capsys.readouterr().out.startswith("model ['item-")


@pytest.mark.long
@pytest.mark.parametrize("due", [False, True], ids=["refresh", "retrain"])
def test_the_retraining_recipe_passes_its_gate_and_swaps_the_model(due, tmp_path):
    write_recent_log(tmp_path, 1500)  # With fewer users neither model learns, and the gate is luck.
    monday = ckv(
        *("train", tmp_path / "events.csv", "--width", 32, "--window", 32, "--epochs", 1 if due else 25),
        *("--until", int(time.time()) - 2 * 86_400, "--out", tmp_path / "models/monday"),
    )
    ckv("ingest", tmp_path / "events.csv", "--store", tmp_path / "store")
    recipe, canary = re.findall(r"(?s)```sh\n(.*?)```", (DOCS / "retraining.md").read_text())
    recipe = recipe.replace("--retrain-days 28", "--retrain-days 1") if due else recipe
    with Server(tmp_path / "models/monday", tmp_path / "store", "--admin-token", ADMIN) as server:
        done = shell(recipe, tmp_path, CKV_TARGET=server.target, CKV_TOKEN=ADMIN)
        assert done.returncode == 0, done.stdout + done.stderr
        assert ("better; passed" if due else "; passed") in done.stdout, done.stdout
        candidate = ckv("inspect", tmp_path / "models/candidate")
        assert (candidate["encoder_version"] != monday["encoder_version"]) == due
        swapped = ModelStatus(candidate["model_version"], monday["model_version"])
        assert server.client(token=ADMIN).get_model() == swapped

        done = shell(canary, tmp_path, CKV_TARGET=server.target, CKV_TOKEN=ADMIN)
        assert done.returncode == 0, done.stdout + done.stderr
        assert f"{monday['model_version']}, and the canary {candidate['model_version']} to 10%" in done.stdout
        assert server.client(token=ADMIN).get_model() == swapped
