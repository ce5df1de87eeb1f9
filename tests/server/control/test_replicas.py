"""Servers that share a store, and no other file, follow its wanted model."""

import shutil
from contextlib import ExitStack, closing, suppress

import pytest

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_server.control.deployment import Deployment, Record, keep_copy, load_copy
from ckv_server.errors import WrongState
from ckv_store.base import open_store
from collectivekv import ItemUpdate, ModelStatus
from service_harness import ADMIN, NotStarted, Server, ckv, events_of, eventually, scored, small_bundle
from valkey_harness import Valkey


@pytest.fixture
def start(bundle, tmp_path):
    def started(machine, *flags, bundle=bundle):
        bundle.save(tmp_path / machine / "current")
        return Server(tmp_path / machine / "current", tmp_path / "store", "--admin-token", ADMIN, *flags)

    return started


def test_a_swap_a_rollback_a_hidden_item_and_a_deletion_reach_the_other_replica(bundle, start, tmp_path):
    (newer := small_bundle(1)).save(tmp_path / "a" / "newer")
    with start("a") as a, start("b") as b:
        first, second = a.client(token=ADMIN), b.client(token=ADMIN)
        second.recommend("u", events=events_of(range(40)))
        first.load_model("newer")
        shutil.rmtree(tmp_path / "a")
        eventually(lambda: second.get_model() == ModelStatus(newer.version, bundle.version))
        assert scored(second.recommend("u")) == pytest.approx(scored(first.recommend("u")), abs=1e-4)
        ckv("model", "fetch", "--store", tmp_path / "store", "--out", tmp_path / "fetched")
        assert Bundle.load(tmp_path / "fetched").version == newer.version

        second.rollback_model()
        eventually(lambda: first.recommend("u").model_version == bundle.version)
        top = second.recommend("u").item_ids[0]
        first.update_items([ItemUpdate(top, hidden=True)])
        eventually(lambda: top not in second.recommend("u").item_ids)
        first.delete_user("u")
        eventually(lambda: b.metric("ckv_cache_users") == 0)


def test_a_new_deployment_is_followed_unless_it_cannot_start(bundle, start):
    with start("a") as a:
        with pytest.raises(NotStarted, match="--cache-bytes"):
            start("b", "--cache-bytes", 1000, bundle=small_bundle(1))
        with start("b", bundle=(newer := small_bundle(2))):
            eventually(lambda: a.client().recommend().model_version == newer.version)
        assert a.metric("ckv_model_swaps_total") == 1


def test_a_replica_that_cannot_follow_says_so_and_keeps_serving(bundle, start, tmp_path):
    with start("a", "--cache-bytes", "400KB") as a, closing(open_store(tmp_path / "store")) as store:
        (large := small_bundle(7, window=60_000)).save(tmp_path / "large")
        record = Record(store)
        assert record.replace(record.deployment.swapped_to(large.version), tmp_path / "large")
        eventually(lambda: "which the store wants: --cache-bytes" in a.log)
        assert a.metric("ckv_model_swaps_total", result="refused") == 1
        client = a.client(token=ADMIN)
        assert client.recommend().model_version == client.rollback_model().model_version == bundle.version
        assert Record(store).deployment.current == bundle.version


def test_of_two_swaps_at_once_one_is_recorded(bundle, bundle_path, tmp_path):
    with closing(open_store(tmp_path / "store")) as store:
        with pytest.raises(InputError, match="no server has started"):
            ckv("model", "fetch", "--store", tmp_path / "store", "--out", tmp_path / "out")
        first, second = Record(store), Record(store)
        assert first.replace(Deployment("a", bundle.version, bundle.version), bundle_path)
        assert not second.replace(Deployment("b", "0" * 16, "0" * 16), None)
        assert Record(store).deployment.current == bundle.version
        assert store.bundle_versions() == [bundle.version]
        with pytest.raises(InputError, match="changed while"):
            keep_copy(store, bundle_path, "0" * 16)


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
def test_a_damaged_copy_of_a_model_is_refused_and_then_replaced(bundle, bundle_path, tmp_path, kind):
    with ExitStack() as stack:
        location = tmp_path / "store" if kind == "sqlite" else stack.enter_context(Valkey()).url
        store = stack.enter_context(closing(open_store(location)))
        keep_copy(store, bundle_path, bundle.version)
        sound = store.get_bundle(bundle.version)
        places = [*range(0, 40, 3), len(sound) // 2, *range(len(sound) - 200, len(sound), 3)]
        flipped = [sound[:at] + bytes([sound[at] ^ 0x49]) + sound[at + 1 :] for at in places]
        for damaged in (b"", sound[:999], *flipped):
            store.put_bundle(bundle.version, damaged)
            assert store.get_bundle(bundle.version) == damaged
            with suppress(InputError, WrongState):
                assert load_copy(store, bundle.version).version == bundle.version
            keep_copy(store, bundle_path, bundle.version)
            assert load_copy(store, bundle.version).version == bundle.version
