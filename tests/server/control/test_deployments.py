"""Rolling updates, rollbacks, and what a swap says of a doubtful model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.bundle import Bundle
from ckv_server.control.deployment import Deployment, Record
from ckv_server.control.doubts import doubts
from ckv_server.control.starting import starting_model
from ckv_server.control.swaps import Swapper
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.runner import ModelRunner
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.saved_codes import CodeSaver
from ckv_server.settings import ServerSettings
from ckv_store.base import open_store
from collectivekv import ModelStatus
from service_harness import ADMIN, Server, ckv, events_of, eventually, refused, small_bundle


@pytest.fixture
def versions(tmp_path):
    bundles = {name: small_bundle(seed) for seed, name in enumerate(("old", "retrained", "new"))}
    for name, bundle in bundles.items():
        bundle.save(tmp_path / name)
    return [bundle.version for bundle in bundles.values()]


@pytest.fixture
def start(tmp_path):
    return lambda name, *flags: Server(tmp_path / name, tmp_path / "store", "--admin-token", ADMIN, *flags)


@pytest.fixture
def store(tmp_path):
    with closing(open_store(tmp_path / "store")) as opened:
        yield opened


def serves(server):
    return server.client().recommend().model_version


def looks_twice(store, version):
    """Returns once a server of that model has seen all that the store holds."""
    for _ in range(2):
        store.set_note("roll-call", version)
        eventually(lambda: store.note("roll-call") != version)


def test_an_old_replicas_restart_moves_nobody_back_and_a_rollback_does(versions, start):
    old, _, new = versions
    with start("old"):
        pass
    with start("new") as first, start("old") as restarted:
        assert serves(restarted) == serves(first) == new and "--forget-swaps" in restarted.log
        assert restarted.client(token=ADMIN).rollback_model() == ModelStatus(old, new)
        eventually(lambda: serves(first) == old)


@pytest.mark.long
def test_a_lone_server_serves_an_earlier_bundle_that_is_named_again(versions, start):
    for name, version in (("old", versions[0]), ("new", versions[2]), ("old", versions[0])):
        with start(name) as server:
            assert serves(server) == version
            server.kill()


def test_in_a_rolling_update_each_server_keeps_its_model_until_a_swap(versions, start, store):
    old, retrained, new = versions
    with start("old", "--rolling-update") as before:
        before.client(token=ADMIN).load_model("retrained")
        with start("new", "--rolling-update") as after:
            looks_twice(store, retrained)
            with start("old", "--rolling-update") as restarted:
                assert [*map(serves, (before, restarted, after))] == [retrained, retrained, new]
                assert (Record(store).deployment.current, Record(store).deployment.previous) == (
                    new,
                    retrained,
                )
                after.client(token=ADMIN).load_model("old")
                eventually(lambda: {*map(serves, (before, restarted, after))} == {old})


@pytest.mark.long
def test_a_rolling_update_that_is_undone_leaves_the_store_wanting_what_is_served(versions, start, store):
    old, _, new = versions
    with start("old", "--rolling-update"):
        pass
    with (
        start("new", "--rolling-update") as leaving,
        start("old", "--rolling-update", "--workers", 2) as back,
    ):
        assert [serves(server) for server in (back, back, leaving)] == [old, old, new]
        assert Record(store).deployment.current == new
        leaving.kill()
        eventually(lambda: back.client(token=ADMIN).get_model() == ModelStatus(old, new))
        assert Record(store).deployment.current == old and back.metric("ckv_model_swaps_total") == 0


def test_a_rollback_to_a_named_version_can_be_repeated(versions, start):
    old, retrained, new = versions
    with start("old") as server:
        client, reach = server.client(token=ADMIN), ("--target", server.target, "--token", ADMIN)
        client.load_model("new")
        refused(
            "FAILED_PRECONDITION", client.rollback_model, model_version=retrained, match=f"{new} and {old}"
        )
        for _ in range(2):
            assert ckv("model", "rollback", "--to", old, *reach)["model_version"] == serves(server) == old
        assert client.rollback_model() == ModelStatus(new, old)
        assert server.log.count(f"rolled back from model {new} to {old}") == 1
        assert server.log.count(f"swapped model {old} for {new}") == 1


def test_an_immediate_rollback_warms_nobody_on_any_server(versions, start):
    with start("old") as a, start("old") as b:
        for server in (a, b):
            server.client().recommend("u", events=events_of([1, 2]))
        a.client(token=ADMIN).load_model("new")
        eventually(lambda: serves(b) == versions[2])
        assert [server.metric("ckv_cache_users") for server in (a, b)] == [1, 1]
        ckv("model", "rollback", "--immediate", "--target", a.target, "--token", ADMIN)
        eventually(lambda: "rolled back" in b.log)
        assert [(serves(s), s.metric("ckv_cache_users")) for s in (a, b)] == [(versions[0], 0)] * 2


@pytest.mark.parametrize("asked", ["here", "elsewhere"])
def test_an_immediate_rollback_calls_off_a_swap_that_is_still_warming(
    versions, store, tmp_path, asked, monkeypatch
):
    def warm(runner, user_ids, goes_on):
        warming.set()
        eventually(lambda: not goes_on())

    def swapper():
        scheduler = Scheduler(model, store, CodeSaver(store, 0, metrics), metrics)
        settings = ServerSettings(swap_warm_seconds=3600, model_root=tmp_path)
        batcher = Mock(control=lambda action: action())
        return Swapper(deployment, tmp_path / "old", scheduler, batcher, store, options, settings, metrics)

    monkeypatch.setattr(ModelRunner, "warm", warm)
    (old, _, new), options = versions, EngineOptions(1 << 20, torch.device("cpu"))
    named, warming, metrics = Bundle.load(tmp_path / "old"), threading.Event(), Metrics()
    model, deployment = starting_model(named, tmp_path / "old", store, options, ServerSettings())
    assert Record(store).replace(deployment.swapped_to(new), tmp_path / "new")
    follower = swapper()
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follower.follow)
        assert warming.wait(60)
        (follower if asked == "here" else swapper()).roll_back(old, immediate=True)
        following.result()
    assert follower.deployment.current == Record(store).deployment.current == old
    assert metrics.registry.get_sample_value("ckv_model_swaps_total", {"result": "refused"}) == 0


def test_the_first_releases_record_is_read_as_a_swap_that_all_follow(store):
    then = {"started_path": "/a", "started": "1", "current": "2", "previous": "1", "loaded": ["2"]}
    store.set_note("model", json.dumps({"format_version": 1, **then}))
    assert Record(store).deployment == Deployment(**then, cause="load")


def trained(best_epoch=3, **validation):
    return replace(small_bundle(), training={"full": {"best_epoch": best_epoch, "validation": validation}})


@pytest.mark.parametrize(
    ("metric", "theirs", "ours", "warns"),
    [("ndcg@10", 0.15, 0.0099, 1), ("ndcg@10", 0.15, 0.1, 0), ("auc", 0.7, 0.55, 1), ("auc", 0.7, 0.65, 0)],
)
def test_far_worse_is_judged_by_the_lead_over_chance(metric, theirs, ours, warns):
    worse, better = trained(**{metric: ours}), trained(**{metric: theirs})
    assert len(doubts(worse, better)) == warns
    assert doubts(better, worse) == doubts(worse, small_bundle()) == doubts(small_bundle(), better) == []


def test_a_swap_to_a_useless_model_says_so_and_goes_ahead(start, tmp_path):
    trained(**{"ndcg@10": 0.15}).save(tmp_path / "good")
    (useless := trained(0, **{"ndcg@10": 0.0099})).save(tmp_path / "useless")
    with start("good") as server:
        command = ["model", "load", "useless", "--target", server.target, "--token", ADMIN]
        result = CliRunner().invoke(cli, command)
        assert result.exit_code == 0 and serves(server) == useless.version
        for text in (result.stderr, server.log):
            assert "kept epoch 0, whose weights are random" in text and "0.0099, against 0.1500" in text
        assert server.client(token=ADMIN).rollback_model().warnings == []
    with start("useless") as server:
        assert "0.0099, against 0.1500" in server.log
