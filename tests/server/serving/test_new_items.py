"""Event types, and items of a refresh, a catalogue or a user's own: served as evaluation scores them."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from ckv_models.config import ModelConfig, choose_codes
from ckv_models.content import BLEND, OTHER, ContentModel, Vocabulary, term_keys
from ckv_models.rules import Rules
from ckv_models.synthetic import random_bundle
from ckv_offline.data.histories import Histories
from ckv_offline.tasks.next_item.new_items import with_new_items
from ckv_offline.tasks.next_item.ranking import has_known_events, item_scores
from ckv_server.engine import core
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving import model as served
from ckv_server.serving.params import RecommendParams, Tags
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import open_store
from ckv_store.events import Event, ItemUpdate
from ckv_store.items import pack_vector
from engine_harness import in_float64
from offline_logs import START

INPUTS, EVERY_ID, SECOND = 30, [f"item-{item}" for item in range(70)], 10**6
TYPES, WORDS = ("", "buy", "cart", "never seen"), [f"w{word}" for word in range(12)]
HEAD = {"head": "history", "history": 40}
MODELS = {
    "plain": {},
    "refreshed": {"outputs": 38, "types": ("buy", "cart")},
    "history": {**HEAD, "outputs": 38, "types": ("buy", "cart")},
    "own new items": {**HEAD, "own_new_items": True},
    "short trail": {**HEAD, "history": 5, "own_new_items": True, "visits": True},
    "everything": {**HEAD, "own_new_items": True, "outputs": 38, "types": ("buy", "cart"), "visits": True},
}


def listing(rng, item_id):
    vector = pack_vector([rng.gauss(0, 1) for _ in range(6)]) if rng.random() < 0.7 else b""
    title = " ".join(rng.sample(WORDS, rng.randrange(5)))
    return ItemUpdate(item_id, (rng.choice("xy"),), rng.random() < 0.15, title, vector)


def bundle_with(fields, content, rng):
    config = ModelConfig(INPUTS, "sasrec", 16, 2, 2, 5, **fields)
    bundle = replace(random_bundle(replace(config, codes=choose_codes(config, "default"))), rules=Rules(True))
    if not content:
        return bundle
    torch.manual_seed(0)
    items = [listing(rng, item_id) for item_id in bundle.item_ids]
    keys = torch.tensor([0.0, OTHER, *sorted(set().union(*map(term_keys, items)))])
    vocabulary = Vocabulary(
        keys, keys.sign() * (1 + torch.rand(len(keys))), torch.zeros(6), torch.randn(6, 4)
    )
    weights = (0.1 * torch.randn(shape) for shape in ((len(keys), 16), (4, 16), (16,)))
    model = ContentModel(
        vocabulary, vocabulary.describe(items), *weights, torch.ones(()), torch.rand(BLEND) / 3
    )
    return replace(bundle, content=model)


def evaluated(bundle, model, events, catalogue, now):
    """Each item's score, or None for a user with no event that the encoder knows."""
    times, items, types = map(np.array, zip(*sorted(events, key=lambda event: event[0]), strict=True))
    ends = np.array([len(items)])
    log = Histories(["u"], EVERY_ID, items.astype(np.int32), times, 0 * ends, ends)
    log = replace(log, types=types.astype(np.uint8), type_names=TYPES, catalogue=[*catalogue.values()])
    log, new = with_new_items(bundle, log)
    if not has_known_events(model, log, log.starts, log.ends)[0]:
        return None
    scores = item_scores(model, log, log.starts, log.ends, np.array([now]), new)[0].tolist()
    return {item_id: score for item_id, score in zip(log.item_ids, scores, strict=True) if score > -np.inf}


@pytest.fixture
def serving(tmp_path):
    with closing(open_store(tmp_path)) as store:

        def start(bundle):
            engine, metrics = (
                core.Engine(bundle, EngineOptions(1 << 22, dtype=torch.float64, page_size=4)),
                Metrics(),
            )
            model = served.ServedModel(engine, store)
            return Scheduler(model, store, CodeSaver(store, 1 << 20, metrics), metrics), store, metrics

        yield start


def answer(scheduler, *jobs):
    waiting = list(jobs)
    while waiting := scheduler.process(waiting):
        for job in waiting:
            scheduler.run_background(job)
    assert not any(job.error for job in jobs)


@pytest.mark.parametrize("content", [False, True], ids=["no content", "content"])
@pytest.mark.parametrize("name", MODELS)
def test_every_reply_is_the_exact_top_k_of_what_evaluation_scores(name, content, serving, monkeypatch):
    monkeypatch.setattr(served, "_VISIT_MARGIN", 1)
    rng = random.Random(name)
    bundle = bundle_with(MODELS[name], content, rng)
    (scheduler, store, metrics), model = serving(bundle), in_float64(bundle)
    pasts, catalogue, clock, recommended = {user: [] for user in "abc"}, {}, START * SECOND, set()
    for _ in range(45):
        if rng.random() < 0.15:
            scheduler.runner.save_residents(60)
            scheduler.model.engine.cache.drop(rng.choice("abc"))
        if rng.random() < 0.4:
            changes = {item_id: listing(rng, item_id) for item_id in rng.sample(EVERY_ID[:60], 3)}
            store.update_items([*changes.values()])
            scheduler.model.catalogue.refresh()
            catalogue |= changes
        jobs = []
        for user in rng.sample("abc", 2):
            clock += rng.choice([0, 0, 1, 300, 90_000]) * SECOND
            late = pasts[user] and rng.random() < 0.25
            when = rng.choice(pasts[user][-25:])[0] - rng.choice([0, 1]) if late else clock
            new = [
                (when, rng.randrange(70), rng.randrange(4)) for _ in range(rng.choice([1, 1, 1, 4, 20, 70]))
            ]
            pasts[user] += new
            tags = rng.choice([None, None, Tags(frozenset("x"), frozenset(), frozenset())])
            names = rng.sample(EVERY_ID, 40)
            wanted = RecommendParams(rng.choice([1, 5, 70]), names[:5], rng.choice([None, None, names]), tags)
            events = [Event(user, EVERY_ID[item], time, "", TYPES[kind].upper()) for time, item, kind in new]
            seen = rng.random() < 0.7
            jobs.append(
                RecommendJob(user_id=user, events=events, wanted=wanted, time=clock, include_seen=seen)
            )
        answer(scheduler, *jobs)
        for job in jobs:
            if (scores := evaluated(bundle, model, pasts[job.user_id], catalogue, job.time)) is None:
                assert job.popular
                continue
            banned = {*job.wanted.exclude, *(item_id for item_id, item in catalogue.items() if item.hidden)}
            banned |= set() if job.include_seen else {EVERY_ID[item] for _, item, _ in pasts[job.user_id]}
            passing = scores.keys() & set(job.wanted.allow or scores) - banned
            if job.wanted.tags:
                passing &= {item_id for item_id, item in catalogue.items() if "x" in item.tags}
            best = sorted(map(scores.get, passing), reverse=True)[: job.wanted.k]
            assert passing >= set(job.item_ids) and len(set(job.item_ids)) == len(best)
            assert job.scores == pytest.approx(best, abs=1e-4)
            assert job.scores == pytest.approx([scores[item] for item in job.item_ids], abs=1e-4)
            recommended |= set(job.item_ids)
    own = bool(bundle.config.own_new_items)
    assert bool(recommended & set(EVERY_ID[len(bundle.item_ids) : 60])) == (content or own)
    assert bool(recommended & set(EVERY_ID[60:])) == own
    assert (
        min(metrics.registry.get_sample_value(f"ckv_cache_{n}_total") for n in ("hits", "loads", "rebuilds"))
        >= 1
    )


def test_a_user_who_makes_ids_up_is_answered_exactly_and_never_kept(serving, monkeypatch):
    monkeypatch.setattr(core, "_MOST_UNKNOWN_BYTES", 2000)
    scheduler, *_ = serving(bundle_with({}, False, None))
    made_up = [f"made up {number}" for number in range(40)]
    jobs = [
        RecommendJob(
            user_id=user,
            events=[Event(user, i, SECOND) for i in items],
            wanted=RecommendParams(5),
            time=SECOND,
        )
        for user, items in (("bot", ["item-3", *made_up]), ("person", ["item-3", *made_up[:3]]))
    ]
    answer(scheduler, *jobs)
    assert (jobs[0].item_ids, jobs[0].scores) == (jobs[1].item_ids, jobs[1].scores)
    assert scheduler.runner.residents() == ["person"]
