"""A history head's served scores are those that evaluation computes, whatever becomes of the cache."""

import json
import random
from contextlib import closing
from dataclasses import replace

import duckdb
import numpy as np
import pytest
import torch

from ckv_models.bundle import Bundle
from ckv_models.config import ModelConfig, choose_codes
from ckv_models.rules import Rules
from ckv_models.synthetic import random_bundle
from ckv_models.trail import GAP_SECONDS, short_trail, trail
from ckv_offline.data.histories import Histories
from ckv_offline.tasks.next_item.ranking import item_scores
from ckv_server.engine.core import Engine
from ckv_server.engine.footprint import footprint
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.pasts import Pasts
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving import model as served
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store.base import open_store
from ckv_store.events import Event
from click_harness import write_rows
from collectivekv import Event as Sent
from collectivekv import ItemUpdate, TagFilter
from engine_harness import in_float64
from offline_logs import START, shoppers
from service_harness import Server, ckv, scored

ITEMS, SECOND = 80, 10**6


def history_bundle(history, visits, kind="sasrec"):
    config = ModelConfig(
        ITEMS, kind, 16, 2, 2, 5, 1 + 20 * (kind == "hstu"), head="history", history=history, visits=visits
    )
    return replace(
        random_bundle(replace(config, codes=choose_codes(config, "default"))), rules=Rules(include_seen=True)
    )


def expected_scores(model, bundle, events, now):
    times, items = np.array(sorted(events, key=lambda event: event[0])).T
    ends = np.array([len(items)])
    log = Histories(["u"], bundle.item_ids, items.astype(np.int32), times.copy(), 0 * ends, ends).read_by(
        bundle
    )
    return item_scores(model, log, log.starts, log.ends, np.array([now]))[0]


def test_a_trail_keeps_the_item_and_each_gap_within_a_sixth():
    gaps = np.concatenate(([0, 1], np.geomspace(1e6, 1e14, 200).astype(np.int64)))
    times, items = np.concatenate(([0], gaps.cumsum())), np.arange(len(gaps) + 1) * 300_000
    entries = trail(items, times)
    assert entries.tolist() == short_trail(items.tolist(), times.tolist()) and (entries >> 6 == items).all()
    seconds = GAP_SECONDS[entries % 64]
    assert seconds[0] == seconds[-1] == 0 < seconds[1]
    np.testing.assert_allclose(seconds[2:-1], gaps[2:] / 1e6, rtol=0.18)


@pytest.mark.parametrize(
    ("history", "visits", "kind"),
    [(3, None, "sasrec"), (60, None, "hstu"), (60, True, "sasrec"), (20, True, "hstu")],
)
def test_every_reply_is_the_exact_top_k_of_the_recomputed_scores(
    history, visits, kind, tmp_path, monkeypatch
):
    monkeypatch.setattr(served, "_VISIT_MARGIN", 1)
    bundle, rng, metrics = history_bundle(history, visits, kind), random.Random(history), Metrics()
    model, past, clock = in_float64(bundle), {user: [] for user in "abc"}, START * SECOND
    with closing(open_store(tmp_path)) as store:
        engine = Engine(bundle, EngineOptions(1 << 22, dtype=torch.float64, page_size=4))
        engine.warm_up()
        saver = CodeSaver(store, 1 << 20, metrics)
        scheduler = Scheduler(served.ServedModel(engine, store), store, saver, metrics)
        for _ in range(50):
            if rng.random() < 0.15:
                scheduler.runner.save_residents(60)
                engine.cache.drop(rng.choice("abc"))
            jobs = []
            for user in rng.sample("abc", 2):
                clock += rng.choice([0, 0, 1, 300, 90_000]) * SECOND
                late = past[user] and rng.random() < 0.25
                when = rng.choice(past[user][-25:])[0] - rng.choice([0, 1]) if late else clock
                new = [
                    (when, int(ITEMS * rng.random() ** 2)) for _ in range(rng.choice([1, 1, 1, 4, 20, 45]))
                ]
                past[user] += new
                names = rng.sample(bundle.item_ids, 30)
                wanted = RecommendParams(
                    rng.choice([1, 5, ITEMS]), names[:5], rng.choice([None, None, names])
                )
                events = [Event(user, f"item-{item}", time) for time, item in new]
                jobs.append(
                    RecommendJob(
                        user_id=user,
                        events=events,
                        wanted=wanted,
                        time=clock,
                        include_seen=rng.random() < 0.8,
                    )
                )
            waiting = jobs
            while waiting := scheduler.process(waiting):
                for job in waiting:
                    scheduler.run_background(job)
            for job in jobs:
                assert not job.error
                scores = dict(
                    zip(
                        bundle.item_ids,
                        expected_scores(model, bundle, past[job.user_id], job.time).tolist(),
                        strict=True,
                    )
                )
                seen = set() if job.include_seen else {f"item-{item}" for _, item in past[job.user_id]}
                best = sorted(
                    set(job.wanted.allow or scores) - {*job.wanted.exclude, *seen},
                    key=scores.get,
                    reverse=True,
                )
                assert list(job.scores) == pytest.approx(
                    [scores[item] for item in best[: job.wanted.k]], abs=1e-5
                )
                assert list(job.scores) == pytest.approx([scores[item] for item in job.item_ids], abs=1e-5)
    assert (
        min(metrics.registry.get_sample_value(f"ckv_cache_{n}_total") for n in ("hits", "loads", "rebuilds"))
        >= 2
    )


def test_the_trail_counts_in_a_users_bytes_and_the_bundle_says_format_2(tmp_path):
    short, long = (history_bundle(history, None) for history in (ITEMS, 1000))
    sizes = [footprint(bundle.model).resident_bytes_per_user for bundle in (short, long)]
    assert sizes[1] - sizes[0] == 4 * (1000 - ITEMS)
    for bundle, version in ((long, 2), (random_bundle(ModelConfig(9)), 1)):
        bundle.save(tmp_path / "b")
        assert json.loads((tmp_path / "b/bundle.json").read_text())["format_version"] == version


def test_a_trained_model_answers_alike_in_the_server_sessions_rank_top_k_explain_and_replay(tmp_path):
    users, model, store = shoppers(40), tmp_path / "model", tmp_path / "store"
    rows = [(user, item, START + time) for user, events in users.items() for item, time in events]
    log = write_rows(tmp_path / "log.csv", rows, "user,item,time")
    made = ckv("train", log, "--width", 32, "--window", 24, "--epochs", 1, "--threads", 1, "--out", model)
    assert (made["model"]["head"], made["model"]["visits"], made["history_bytes_per_event"]) == (
        "history",
        True,
        4,
    )
    ckv("ingest", log, "--store", store)
    ckv("top-k", model, log, "--k", 5, "--out", tmp_path / "top.parquet")
    top = dict(
        duckdb.sql(f"SELECT item_id, score FROM '{tmp_path}/top.parquet' WHERE user_id = 'u0'").fetchall()
    )
    first = max(top, key=top.get)
    assert first in {item for item, _ in users["u0"]}
    assert ckv("explain", model, log, "--user", "u0", "--item", first)["score"] == pytest.approx(
        top[first], abs=1e-4
    )
    with Server(model, store) as server:
        client, same = server.client(), pytest.approx(top, abs=1e-4)
        session = [Sent(item_id=item, time=START + time) for item, time in reversed(users["u0"])]
        assert scored(client.recommend("u0", 5)) == same
        assert scored(client.recommend(k=5, events=session)) == same
        assert scored(client.rank("u0", [*top])) == same
        bundle = Bundle.load(model)
        assert client.recommend("nobody", 1).item_ids == [bundle.item_ids[bundle.fallback.argmax()]]
        replayed = ckv("replay", model, log, "--target", server.target)
        assert replayed["served"] == pytest.approx(replayed["offline"])
        client.update_items([ItemUpdate(first, hidden=True), ItemUpdate([*top][1], tags=["no"])])
        assert client.recommend("u0", 3, tags=TagFilter(none_of=["no"])).item_ids == [*top][2:]
    timed = ckv("bench", "step", "--bundle", model, "--events", log, "--seconds", 0.02, "--device", "cpu")
    assert (
        timed["median_events"] == 30 and timed["collective_bytes_per_user"] < timed["full_bytes_per_user"] / 3
    )


@pytest.mark.parametrize("length", [1, 2, 17, 30])
def test_appending_to_a_trail_is_the_same_as_placing_an_event_last(length):
    config, rng = replace(history_bundle(length, None).config, types=("buy",)), random.Random(0)
    pasts = Pasts(config, ())
    past, now = pasts.whole([(0, 1)], ()), 0
    for _ in range(50):
        now += rng.choice([1, SECOND, 10**5 * SECOND])
        token = now, rng.randrange(2 * ITEMS)
        assert pasts.appended(past, token) == (past := pasts.after(past, [token]))
        assert pasts.appended(past, token) is None
