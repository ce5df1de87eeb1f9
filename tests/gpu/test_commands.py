"""Whole commands on a GPU, real or pretend: training, benchmarks and servers."""

import os
import signal
from contextlib import contextmanager

import pytest
import torch

from ckv_models.bundle import Bundle
from ckv_offline.data.synthetic import write_synthetic_log
from click_harness import LATEST, click_bundle, synthetic_rows, write_rows
from service_harness import ADMIN, ckv, events_of, eventually, program, scored, small_bundle

pytestmark = pytest.mark.long

TINY = "--width", 16, "--window", 12, "--epochs", 1, "--distill-epochs", 1, "--threads", 1
SMALL = "--shape", "default", "--window", 20, "--items", 1000, "--batch", 4, "--users", 8, "--seconds", 0.02


@pytest.fixture
def children(cuda, monkeypatch):
    """Processes that a test starts have the same GPU as it has."""
    if torch.cuda.get_device_name(cuda) == "a pretend GPU":
        from pretend_gpu import environment

        monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])


@contextmanager
def serving(bundle, folder, *flags, device="cuda", **environment):
    from ckv_loadtest.local_server import LocalServer
    from collectivekv import Client

    folder.mkdir(exist_ok=True)
    bundle.save(folder / "model")
    flags = "--device", device, "--admin-token", ADMIN, "--threads", 1, *flags
    with (
        (folder / "log").open("w") as log,
        LocalServer(folder / "model", folder / "store", *map(str, flags), env=environment, log=log) as server,
        Client(server.target, token=ADMIN, timeout=120, retries=0) as client,
    ):
        yield server, client
    assert '"exception"' not in (text := (folder / "log").read_text()), text


@pytest.mark.parametrize(
    "flags",
    [
        ("--model", "sasrec", "--history", 0),
        ("--model", "hstu", "--history", 30, "--visits"),
        ("--model", "sasrec", "--recipe", "paper"),
        ("--model", "twin", "--label-col", "is_click"),
        ("--model", "hstu", "--task", "click", "--label-col", "is_click"),
    ],
    ids=["sasrec", "hstu with a history head", "paper", "twin", "hstu for clicks"],
)
def test_what_is_trained_there_scores_as_on_a_cpu_and_can_be_served(cuda, tmp_path, flags):
    from engine_harness import Harness

    log, model, clicks = tmp_path / "log.csv", tmp_path / "model", flags[-2:] * ("--label-col" in flags)
    write_rows(log, synthetic_rows()) if clicks else write_synthetic_log(log, 60)
    ckv("train", log, *flags, *TINY, "--device", "cuda", "--out", model)
    there, here = (
        ckv("evaluate", model, log, *clicks, "--device", name)["model"] for name in ("cuda", "cpu")
    )
    assert there == pytest.approx(here, abs=0.04)
    engine = Harness(Bundle.load(model), device=cuda).engine
    engine.warm_up()
    assert engine.scores_are_finite()


@pytest.mark.parametrize(
    "name", ["attention", "attention --model hstu", "rank", "step", "step --model hstu", "memory", "scaling"]
)
def test_a_benchmark_runs(cuda, name):
    result = ckv("bench", *name.split(), *SMALL, "--device", "cuda")
    assert result["machine"]["gpu"] and min(timing["median_us"] for timing in result["timings"].values()) > 0


@pytest.mark.parametrize("name", ["step", "partial"])
def test_a_benchmark_of_a_bundle_runs(cuda, tmp_path, name):
    small_bundle().save(model := tmp_path / "model")
    rows = [(n % 4, f"item-{n * n % 199}", 1_700_000_000 + n) for n in range(1200)]
    log = write_rows(tmp_path / "log.csv", rows, "user_id,item_id,timestamp")
    flags = "--bundle", model, "--events", log, "--batch", 2, "--users", 4, "--seconds", 0.02
    assert ckv("bench", name, *flags, "--device", "cuda")["machine"]["gpu"]


def test_the_benchmark_of_saved_codes_runs(cuda):
    program("valkey-server")
    assert ckv("bench", "resume", *SMALL, "--window", 40, "--device", "cuda")["speedup"] > 0


@pytest.mark.parametrize("name", ["serve", "capacity --window 600", "cold", "refresh --window 40"])
def test_a_benchmark_of_servers_runs(children, name):
    result = ckv("bench", *SMALL, *name.split(), "--seconds", 0.5, "--device", "cuda")
    assert result["machine"]["gpu"] and not any(result[key] for key in result if key.endswith("errors"))


@pytest.mark.parametrize(
    "bundle",
    [lambda: small_bundle(kind="hstu"), lambda: click_bundle("hstu", **LATEST)],
    ids=["next item", "clicks"],
)
def test_a_server_answers_as_one_on_a_cpu_through_evictions_and_rebuilds(children, tmp_path, bundle):
    from ckv_server.engine.footprint import footprint

    sizes, answers = footprint(bundle().model), {}
    room = sizes.pool_bytes + 4 * sizes.resident_bytes_per_user
    for device in ("cuda", "cpu"):
        with serving(bundle(), tmp_path / device, "--cache-bytes", room, device=device) as (server, client):
            answers[device] = [
                scored(
                    client.rank(f"user-{user}", [f"item-{n}" for n in range(10)], events=events, time=10**6)
                )
                for first, count in ((0, 40), (40, 3), (43, 1))
                for user in range(8)
                for events in [events_of([(user + n) % 50 for n in range(count)], first_time=first + 1)]
            ]
            for kind in ("evictions", "loads", "rebuilds"):
                assert server.metric(f"ckv_cache_{kind}_total") > 0
    agree = [there == pytest.approx(here, abs=2e-3) for there, here in zip(*answers.values(), strict=True)]
    assert sum(agree) >= 0.85 * len(agree)  # A near-tie in the router may flip a code.


def test_swaps_need_room_for_two_arenas_and_a_spoiled_gpu_ends_the_server(pretend, children, tmp_path):
    arena = 64 << 20
    for seed in (1, 2):
        small_bundle(seed).save(tmp_path / f"model-{seed}")
    room = {"PRETEND_GPU_BYTES": str(2.5 * arena)}
    with serving(small_bundle(), tmp_path, "--cache-bytes", arena, **room) as (server, client):
        for name in ("model-1", "model-2", "model"):
            client.load_model(name)
            assert len(client.recommend("a", 3, events=events_of([1])).items) == 3
        os.kill(server.process.pid, signal.SIGUSR2)
        eventually(lambda: server.process.poll() is not None)
    assert server.process.returncode == 1 and "illegal memory access" in (tmp_path / "log").read_text()
