"""Training under torchrun, with gloo on loopback."""

import json
import os
import subprocess
import sys

import pytest
import torch

from ckv_loadtest.local_valkey import free_port
from ckv_models.bundle import Bundle
from ckv_offline.data.synthetic import write_synthetic_log
from ckv_offline.files.event_file import read_histories
from ckv_offline.pipeline import train_bundle
from ckv_offline.training.settings import Settings
from click_harness import synthetic_rows, write_rows
from offline_logs import CPU
from service_harness import ckv

# With nothing drawn at random and a linear loss, the processes' shares add up to the very same step.
CONFIG = """
width = 16
layers = 1
window = 32
epochs = 2
learning_rate = 0.02
dropout = 0
distill_epochs = 1
distill_learning_rate = 0.02
distill_dropout = 0
commitment = 0
codes = [{keys = {pool_size = 600}, values = {pool_size = 600}}]
"""


pytestmark = pytest.mark.long


def torchrun(*arguments):
    done = subprocess.run(
        [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "ckv", *arguments),
            *("--device=cpu", "--threads=1", "--json"),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_two_processes_train_what_one_does_and_only_the_leader_writes(tmp_path):
    log, config = tmp_path / "log.csv", tmp_path / "config.toml"
    write_synthetic_log(log, users=151)
    config.write_text(CONFIG)
    one = train_bundle(
        read_histories(log), Settings.load(config), CPU, tmp_path / "one", tmp_path / "one-full"
    )
    outputs = "--out", tmp_path / "two", "--keep-full", tmp_path / "two-full"
    done = torchrun("train", log, "--config", config, *outputs)
    two = Bundle.load(tmp_path / "two")
    assert json.loads(done.stdout)["model_version"] == two.version
    assert done.stderr.count("distil: epoch 1/1") == 1
    assert {path.name for path in tmp_path.glob("*two*")} == {"two", "two-full"}

    full, other = (Bundle.load(tmp_path / name) for name in ("one-full", "two-full"))
    assert full.training["full"]["best_epoch"] == 2 and one.training["collective"]["best_epoch"] == 1
    torch.testing.assert_close(other.model.item_vectors, full.model.item_vectors, rtol=0, atol=2e-3)
    distilled = (one.model.item_vectors - full.model.item_vectors).norm()
    assert (two.model.item_vectors - one.model.item_vectors).norm() < 0.2 * distilled


def test_two_processes_compress_a_click_model_together(tmp_path):
    log = write_rows(tmp_path / "log.csv", synthetic_rows())
    ckv(
        "train",
        log,
        "--model",
        "hstu",
        "--task",
        "click",
        "--kv",
        "full",
        "--width",
        16,
        "--epochs",
        1,
        "--out",
        tmp_path / "full",
    )
    done = torchrun("compress", tmp_path / "full", log, "--min-quality", "0.01", "--out", tmp_path / "two")
    assert json.loads(done.stdout)["model_version"] == Bundle.load(tmp_path / "two").version
    assert [done.stderr.count(line) for line in ("distil: epoch 1/1", "Gate ")] == [1, 1]
