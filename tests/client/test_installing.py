"""The client as a distribution of its own, in a fresh environment."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from service_harness import Server, small_bundle

ROOT = Path(__file__).parents[2]


def test_it_has_the_whole_packages_version_and_bounds():
    whole, client = (
        tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in (ROOT, ROOT / "proto")
    )
    assert (client["version"], client["requires-python"]) == (whole["version"], whole["requires-python"])
    assert set(client["dependencies"]) < set(whole["dependencies"])


@pytest.mark.long
def test_it_installs_alone_and_beside_the_whole_package(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    python = tmp_path / "env/bin/python"

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def pip(verb, *arguments):
        return run(sys.executable, "-m", "uv", "pip", verb, "--python", python, *arguments)

    def used():
        """Where the package is, after a call with it."""
        call = f"assert len(c.Client({server.target!r}).recommend('ann', 3).items) == 3"
        return Path(run(python, "-c", f"import collectivekv as c; {call}; print(c.__file__)")).parents[1].name

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    pip("install", ROOT / "proto")
    installed = {line.split()[0] for line in pip("list").splitlines()[2:]}
    assert installed <= {"collectivekv-client", "grpcio", "protobuf", "typing-extensions"}
    small_bundle().save(tmp_path / "model")
    with Server(tmp_path / "model", tmp_path / "store") as server:
        assert used() == "collectivekv_client"
        for how, place in ((("--editable",), "proto"), ((), "site-packages")):
            pip("install", "--no-deps", *(how or ["--offline"]), ROOT)
            assert used() == place
            pip("uninstall", "collectivekv")
            assert used() == "collectivekv_client"
        pip("install", "--offline", "--no-deps", ROOT)
        pip("uninstall", "collectivekv-client")
        assert used() == "site-packages"
