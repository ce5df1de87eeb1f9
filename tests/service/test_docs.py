"""The examples in the manual, run as they stand."""

import os
import re
import shutil
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest

from ckv_server.settings import ServerSettings
from collectivekv.v1 import admin_pb2, catalogue_pb2, recommender_pb2
from service_harness import ADMIN, small_bundle

DOCS = Path(__file__).parents[2] / "docs"


def examples(language, target):
    blocks = re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / "api.md").read_text())
    return "".join(blocks).replace("127.0.0.1:50051", target)


def test_every_rpc_has_an_example_and_every_setting_a_mention():
    modules = (recommender_pb2, catalogue_pb2, admin_pb2)
    services = [service for module in modules for service in module.DESCRIPTOR.services_by_name.values()]
    methods = {f"{service.name}/{method.name}" for service in services for method in service.methods}
    assert set(re.findall(r"(?m)^call (\S+)", examples("sh", ""))) == methods
    text = (DOCS / "api.md").read_text() + (DOCS / "operations.md").read_text()
    assert [f.name for f in fields(ServerSettings) if f"`--{f.name.replace('_', '-')}`" not in text] == []


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_the_grpcurl_examples_run(server, bundle_path):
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
