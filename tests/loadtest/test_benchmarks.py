"""The benchmarks run, and their ratios are of what they measured. No test depends on a speed."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from ckv.main import cli
from ckv_loadtest.bench import partial
from ckv_loadtest.bench.baselines import EagerFullCache, Recompute
from ckv_loadtest.bench.harness import K, Options, collective
from ckv_loadtest.bench.servers import full_window_histories
from ckv_models.config import ModelConfig
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from ckv_offline.data.synthetic import write_synthetic_log

SMALL = [
    "--shape",
    "default",
    "--items",
    "1000",
    "--batch",
    "4",
    "--seconds",
    "0.02",
    "--device",
    "cpu",
    "--json",
]


def bench(name, *flags):
    threads = torch.get_num_threads()
    result = CliRunner().invoke(cli, ["bench", name, *SMALL, *flags], catch_exceptions=False)
    torch.set_num_threads(threads)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("name", "model", "baseline"),
    [("attention", "sasrec", "sdpa"), ("attention", "hstu", "matmul"), ("rank", "sasrec", "sdpa")],
)
def test_a_kernels_speedup_is_over_the_fastest_dtype(name, model, baseline):
    result = bench(name, "--model", model)
    medians = {key: timing["median_us"] for key, timing in result["timings"].items()}
    baselines = [median for key, median in medians.items() if key.startswith(baseline)]
    assert len(baselines) == 3 and result["speedup"] == min(baselines) / medians["collective"]


@pytest.mark.parametrize("model", ["sasrec", "hstu"])
def test_the_steps_speedup_is_over_the_full_cache(model):
    result = bench("step", "--model", model, "--users", "8")
    medians = {key: timing["median_us"] for key, timing in result["timings"].items()}
    assert result["speedup"] == medians["full"] / medians["collective"]
    assert result["speedup_over_recompute"] == medians["recompute"] / medians["collective"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.half], ids=["as on a cpu", "as on a gpu"])
@pytest.mark.parametrize("kind", ["sasrec", "hstu"])
@pytest.mark.parametrize("baseline", [EagerFullCache, Recompute])
def test_the_torch_baselines_do_the_whole_job(baseline, kind, dtype):
    contender = baseline(ModelConfig(300, kind, window=50), 4, 2, torch.device("cpu"), dtype)
    for users in ([0, 1], [2, 3], [0, 1]):
        for row, history in zip(contender(), contender._histories[users], strict=True):
            assert len(row.unique()) == K and not torch.isin(row, history).any()


@pytest.mark.parametrize("kind", ["sasrec", "hstu"])
def test_in_fp16_padding_is_masked_as_in_fp32(kind):
    model = random_bundle(ModelConfig(300, kind, window=8)).model
    items, valid = torch.arange(40).view(2, 20), torch.arange(20) >= torch.tensor([[0], [17]])
    expected, found = model(items, valid=valid), model.half()(items, valid=valid)
    assert found.isfinite().all()
    torch.testing.assert_close(found[valid].float(), expected[valid], rtol=0, atol=0.05)


def test_the_other_engine_benchmarks_report_their_figures():
    memory = bench("memory", "--users", "300")
    assert memory["users"] == 300 and memory["full_kv_bytes_per_user"] == 200 * 1024
    assert len(bench("scaling", "--window", "20")["timings"]) == 8
    assert bench("limits")["memory_bytes"] > 0
    host = bench("host")
    assert host["host_ms"] == host["bookkeeping_ms"] + host["filters_ms"]
    assert bench("rules")["changed_share"] > 0
    assert bench("step", "--history", "64")["shape"]["head"] == "history"


@pytest.mark.long
def test_the_server_benchmarks_run_real_servers():
    serve = bench("serve", "--users", "8", "--window", "20", "--seconds", "0.25")
    assert (
        serve["unary_share_of_empty"]
        == serve["unary_calls_per_cpu_second"] / serve["empty_unary_calls_per_cpu_second"]
    )
    search = bench("search", "--items", "3000")
    assert search["recall"] >= 0.9 and search["wrong_replies"] == 0 and search["ready_seconds"] > 0
    batch = bench("batch", "--window", "40", "--seconds", "0.2")
    assert batch["speedup"] == batch["full_cpu_us"] / batch["collective_cpu_us"]
    capacity = bench("capacity", "--users", "40", "--window", "600", "--seconds", "0.5")
    assert (capacity["collective_resident_users"], capacity["collective_hit_ratio"]) == (40, 1)
    assert capacity["full_resident_users"] <= 2 and capacity["full_hit_ratio"] < 1
    assert capacity["collective_errors"] == capacity["full_errors"] == 0


@pytest.mark.long
def test_the_benchmarks_of_cold_users_and_of_a_refresh_run_real_servers():
    cold = bench("cold", "--users", "6", "--seconds", "1")
    assert cold["stored_share"] >= cold["answered_share"] >= cold["partial_share"] >= 0
    assert cold["waiting_partial_share"] == 0
    refresh = bench("refresh", "--users", "8", "--window", "40", "--seconds", "0.3")
    assert refresh["rebuilds"] == 0
    assert refresh["p99_over_steady"] == refresh["swapping_p99_ms"] / refresh["steady_p99_ms"]


def test_a_partial_reply_loses_nothing_unless_the_model_reads_further_back():
    config = ModelConfig(300, width=16, window=100)  # It reads 199 events.
    log = full_window_histories(replace(config, window=400), 2)
    options = Options(config, torch.device("cpu"), users=20, trained=(random_bundle(collective(config)), log))
    result = partial.run(options)
    assert result["cases"] == 20 and result["newest_256_ndcg@10"] == result["whole_ndcg@10"]
    assert result["newest_256_overlap"] == 1 > result["newest_16_overlap"] > result["popular_overlap"]


def test_the_device_benchmarks_need_neither_faiss_nor_the_stores_or_readers_libraries():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["faiss", "apsw", "duckdb", "grpc_health", "grpc_reflection", "hdrh"]))
from ckv.main import cli
for name in ("attention", "rank", "step", "memory"):
    cli(["bench", name, "--users", "8", *{SMALL}], standalone_mode=False)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [json.loads(line)["benchmark"] for line in result.stdout.splitlines()] == [
        "attention",
        "rank",
        "step",
        "memory",
    ]


@pytest.mark.long
def test_training_is_timed_beside_another_python(tmp_path):
    write_synthetic_log(log := tmp_path / "events.csv", 10)
    result = bench("train", "--events", str(log), "--release-python", sys.executable)
    assert result["score"] == result["release_score"] > 0
    assert 0 < result["seconds_to_best"] <= result["seconds"]
    assert result["speedup"] == result["release_seconds"] / result["seconds"]
    with pytest.raises(InputError, match=r"ckv train failed .* cannot read .*absent\.csv"):
        bench("train", "--events", str(tmp_path / "absent.csv"))
