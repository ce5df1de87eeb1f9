"""What the server asks of a GPU, as the pretend one counts it."""

import random
from contextlib import closing

import pytest
import torch

from ckv_server.engine import click_search
from ckv_server.engine.core import Engine
from ckv_server.engine.filters import Filter
from ckv_server.engine.footprint import footprint
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.model import ServedModel
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import open_store
from ckv_store.events import Event
from click_harness import BATCHED, LATEST, click_bundle, mixed_batch
from engine_harness import ITEMS, Harness, bundle_of, history_batch

CUDA = torch.device("cuda", 0)
PAPER = {"attention": "expand", "search": "faiss"}
STEADY = {"upload": 2, "replay": 1, "download": 1, "wait": 1}  # The events go up, and then the filters.


class Site:
    """A scheduler on the pretend GPU, with room for about `users` users."""

    def __init__(self, device, store, users):
        bundle, self._rng = bundle_of("hstu", "default", window=40), random.Random(0)
        sizes = footprint(bundle.model)
        self.engine = Engine(
            bundle, EngineOptions(sizes.pool_bytes + users * sizes.resident_bytes_per_user, CUDA)
        )
        self.engine.warm_up()
        self._device, self.saver = device, CodeSaver(store, 1 << 20, metrics := Metrics())
        self._scheduler = Scheduler(ServedModel(self.engine, store), store, self.saver, metrics)

    def batch(self, **new_events):
        """What it took of the device, but for single operators."""
        jobs = [
            RecommendJob(user_id=user, events=self._events(user, count), wanted=RecommendParams(3), time=0)
            for user, count in new_events.items()
        ]
        with self._device.counting() as counts:
            assert not self._scheduler.process(jobs)
        assert all(len(job.item_ids) == 3 for job in jobs)
        assert counts.pop("operator") < 30
        return counts

    def _events(self, user, count):
        return [Event(user, f"item-{self._rng.randrange(20)}") for _ in range(count)]


@pytest.fixture
def store(tmp_path):
    with closing(open_store(tmp_path / "store")) as opened:
        yield opened


def test_a_step_is_one_replay_and_one_download(pretend, store):
    site = Site(pretend, store, users=10)
    assert site.batch(a=1, b=1, c=1) == STEADY
    assert site.batch(a=1, b=5, c=0, d=2) == STEADY


def test_a_batchs_evictions_are_copied_together_and_add_no_wait(pretend, store):
    site = Site(pretend, store, users=8)
    for user in "aabbccddeeffgghh":
        site.batch(**{user: 20})
    evicted, saved = site.engine.cache.evictions, len(site.saver.pending_users())
    counts = site.batch(**dict.fromkeys("uvwxyz", 30))
    assert len(site.saver.pending_users()) - saved == site.engine.cache.evictions - evicted >= 3
    # One goes before the step, which reuses pages, and one after, when the users' bookkeeping has grown.
    assert counts in [STEADY | {"upload": 2 + more, "download": 1 + more} for more in (1, 2)]


def searching(device, search, queries, filters):
    with device.counting() as counts:
        search.search(queries, filters)
    return counts


@pytest.mark.parametrize(("variant", "code", "more", "options"), BATCHED)
def test_ranking_clicks_waits_once_and_its_operators_do_not_grow_with_the_batch(
    pretend, variant, code, more, options
):
    harness = Harness(click_bundle(variant, code, **more), device=CUDA, **options)
    (rows, filters), search = mixed_batch(harness, 11), harness.engine.search
    search.search(rows, filters)  # The pools are laid out at their first use.
    few, many = (searching(pretend, search, rows[:users], filters[:users]) for users in (2, 11))
    assert few.pop("operator") == many.pop("operator")
    assert few == many == {"upload": 1, "download": 1, "wait": 1}


def test_clicks_that_need_several_passes_still_wait_once(pretend, monkeypatch):
    counts = []
    for most in (1 << 25, 4000):
        monkeypatch.setitem(click_search._LIMITS, "cuda", click_search._Limits(most, most, most))
        harness = Harness(click_bundle("twin", **LATEST), device=CUDA)
        counts.append(searching(pretend, harness.engine.search, *mixed_batch(harness, 11)))
    assert counts[1].pop("operator") > 3 * counts[0].pop("operator")
    assert counts[0] == counts[1]


@pytest.mark.parametrize("more", [{}, {"types": ("buy",), "own_new_items": True}])
def test_the_history_head_shares_the_searchs_wait_and_its_operators_do_not_grow(pretend, more):
    search, queries, filters = history_batch(CUDA, 9, **more)
    few, many = (searching(pretend, search, queries[:users], filters[:users]) for users in (2, 9))
    assert few.pop("operator") == many.pop("operator")
    assert few == many == {"upload": 2, "download": 2, "wait": 1}


@pytest.mark.parametrize(
    ("bundle", "options"),
    [
        (lambda: bundle_of("sasrec", "default", window=40), {}),
        (lambda: bundle_of("hstu", "mixed", window=40), {}),
        (lambda: bundle_of("hstu", "full", window=40), {}),
        (lambda: bundle_of("sasrec", "paper", window=40), PAPER),
        (lambda: click_bundle("hstu", window=40), {"attention": "codes"}),
        (lambda: click_bundle("hstu", window=40, **LATEST), {}),
        (lambda: click_bundle("twin", window=40), {}),
    ],
    ids=["default", "mixed", "full", "paper", "clicks on codes", "clicks by id", "twin"],
)
def test_triton_has_nothing_to_compile_after_the_warm_up(pretend, bundle, options):
    harness = Harness(bundle(), device=CUDA, page_size=2, **options)
    engine = harness.engine
    engine.warm_up()
    compiled = set(pretend.variants)
    for events in (1, 2, 3, 16, 17, 31, 32):
        history = [(n, n % ITEMS) for n in range(events)]
        engine.encoder(0, history, ())
        for users in (1, 3):
            answers = harness.request({f"{events}/{users}/{n}": history for n in range(users)}, 100)
            engine.search.search(torch.stack([row for row, _ in answers.values()]), [Filter(5)] * users)
    assert compiled and pretend.variants == compiled


def test_faiss_has_indexes_only_when_asked_for_and_they_pin_nothing(pretend):
    Harness(bundle_of("sasrec", "default"), device=CUDA).engine.warm_up()
    assert not pretend.counts["FAISS index"]
    Harness(bundle_of("sasrec", "paper"), device=CUDA, **PAPER).engine.warm_up()
    assert pretend.counts["FAISS index"] and not pretend.counts["bytes pinned by FAISS"]


def test_the_papers_routing_stays_on_the_device(pretend):
    harness = Harness(bundle_of("sasrec", "paper"), device=CUDA, **PAPER)
    with pretend.counting() as counts:
        harness.request({"a": [(0, 1)]}, 1)
    assert counts["FAISS search"] == 2 * harness.bundle.config.layers
    assert not {"download", "blocking download"} & counts.keys()
    assert "expand" in {name for name, _ in pretend.variants}
