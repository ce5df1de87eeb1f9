"""Hit rates and coverage: against counts of our own, on real servers, and through the alert rules."""

import json
import random
import subprocess
import time
import tracemalloc
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.rules import Rules
from ckv_server.control.scoreboard import score
from ckv_server.control.starting import prepare_model
from ckv_server.engine.filters import Filter
from ckv_server.engine.options import EngineOptions
from ckv_server.metrics import Metrics
from ckv_server.scheduler.jobs import DeleteJob, IngestJob, MergeJob, RecommendJob
from ckv_server.scheduler.scheduler import Scheduler
from ckv_server.serving.live_quality import GROUPS, HORIZON_SECONDS, STEADY_PER_SECOND
from ckv_server.serving.params import RecommendParams
from ckv_server.serving.saved_codes import CodeSaver
from ckv_store import events as stored
from ckv_store.base import open_store
from collectivekv import Event, RecommendRequest
from service_harness import ADMIN, Server, ckv, events_of, eventually, program, small_bundle

ALERTS = Path(__file__).parents[3] / "deploy" / "alerts.yml"


class Rig(Scheduler):
    """With no threads, and a clock that moves only when told."""

    def __init__(self, store):
        bundle, metrics = replace(small_bundle(), rules=Rules(event_types=("view",))), Metrics()
        model = prepare_model(bundle, EngineOptions(16 << 20), store)
        super().__init__(model, store, CodeSaver(store, 0, metrics), metrics)
        self.store, self.now = store, self.quality._paced
        self.quality.capacity_bytes, self.quality._clock = 1 << 20, lambda: self.now

    def do(self, *jobs):
        away = self.process(jobs)
        while away:
            for job in away:
                self.run_background(job)
            away = self.process(away)
        assert not any(job.error for job in jobs)

    def ask(self, user_id, *items, **options):
        """Returns an item of the reply."""
        events = [stored.Event(user_id, item) for item in items]
        self.do(
            job := RecommendJob(user_id=user_id, events=events, wanted=RecommendParams(5), time=0, **options)
        )
        return job.item_ids[-1]

    def send(self, user_id, item_id, event_type=""):
        self.do(IngestJob(events=[stored.Event(user_id, item_id, None, "", event_type)]))

    @property
    def counted(self):
        return score(self.quality.counts[self.model.version])[:2]


@pytest.fixture
def rig(tmp_path):
    with closing(open_store(tmp_path)) as store:
        yield Rig(store)


def test_only_the_next_event_counts_and_only_against_the_last_reply(rig):
    shown = rig.ask("u", "item-1")
    shown = rig.ask("u", shown, "item-2")
    assert rig.counted == (1, 1)
    rig.send("u", "item-3", "a type that the model skips")
    rig.ask("u", ranks=True)
    rig.send("u", shown)
    rig.send("u", shown)
    assert rig.counted == (2, 2)
    rig.ask("u")
    rig.send("u", "unknown to the model")
    assert rig.counted == (3, 2)
    rig.store.append([stored.Event("u", rig.ask("u"))])  # As another worker would.
    rig.ask("u", "item-4")
    assert rig.counted == (4, 3)
    rig.quality._stride, rig.quality._skip = 9, 8  # The next reply is not sampled.
    rig.send("u", rig.ask("u"))
    assert rig.counted == (4, 3)


def test_old_replies_merged_events_and_load_tests_count_for_nothing(rig):
    rig.ask(f"{stored.RESERVED_PREFIX}1", "item-1")
    assert rig.quality.nbytes == 0
    rig.send("guest", rig.ask("ann", "item-1"))
    rig.do(MergeJob(user_id="guest", to_user_id="ann"))
    shown = rig.ask("ann")
    rig.now += HORIZON_SECONDS + 1
    rig.send("ann", shown)
    assert (rig.counted, rig.quality.nbytes) == ((0, 0), 0)


def test_a_deletion_here_or_elsewhere_erases_the_user_s_replies(rig):
    for user_id in "abcd":
        rig.ask(user_id, "item-1")
    rig.do(DeleteJob(user_id="a"))
    rig.store.delete_user("b"), rig.store.merge_users("c", "z")
    rig.follow_deletions(lambda action: action())
    assert set(rig.quality.find(None)) == {"d"}
    assert rig.quality.coverage(rig.model.version) == (5, 5, 200)


def test_the_sample_keeps_to_its_bytes_and_its_pace(rig):
    quality, ranking = rig.quality, rig.model.engine.search.popular(Filter(100))
    tracemalloc.start()
    taken = []
    for second in range(30):
        rig.now += 1
        positions = [position for _ in range(100) for position in quality.sample(64)]
        for n in range(len(positions)):
            quality.record(f"user-{second}-{n}", 1000 + n, rig.model, ranking, (), False, False)
        taken.append(len(positions))
    del positions
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.5 * quality.nbytes < used <= quality.nbytes <= quality.capacity_bytes
    assert max(taken[2:]) <= STEADY_PER_SECOND and 0 < sum(taken[-10:]) < 100


@pytest.mark.parametrize("users", [8, 300])
def test_the_interval_covers_the_true_rate_though_users_differ(users):
    rng, covered = random.Random(0), 0
    for _ in range(300):
        counts = [0] * 2 * GROUPS
        for _ in range(users):
            group, rate = rng.randrange(GROUPS), rng.betavariate(1, 3)
            counts[group] += 20
            counts[GROUPS + group] += sum(rng.random() < rate for _ in range(20))
        found = score(counts)
        covered += found.hit_rate_low <= 0.25 <= found.hit_rate_high
    assert 0.9 < covered / 300 < 0.99


def test_the_status_adds_up_every_server_s_counts_for_both_models(tmp_path):
    for seed, name in enumerate(("old", "new")):
        small_bundle(seed).save(tmp_path / name)
    arguments, rng = (tmp_path / "old", tmp_path / "store", "--admin-token", ADMIN), random.Random(0)
    with Server(*arguments) as a, Server(*arguments) as b:
        admin = a.client(token=ADMIN)
        admin.recommend("before", events=[Event(item_id=admin.recommend("before").item_ids[0])])
        status = admin.load_model("new", traffic_share=0.5)
        eventually(lambda: b.client(token=ADMIN).get_model().canary_version)
        counts = {version: [0, 0] for version in (status.model_version, status.canary_version)}
        for n in range(60):
            client = (a, b)[n % 2].client()
            reply = client.recommend(f"user-{n}", events=events_of([n]))
            item_id = rng.choice([reply.item_ids[-1], "other"])
            client.ingest([Event(user_id=f"user-{n}", item_id=item_id)])
            counts[reply.model_version][0] += 1
            counts[reply.model_version][1] += item_id != "other"

        def shown():
            return {q.model_version: [q.next_events, q.hits] for q in admin.get_model().live_quality}

        eventually(lambda: shown() == counts)
        text = CliRunner().invoke(cli, ["model", "status", "--target", a.target, "--token", ADMIN]).stdout
        for quality in admin.get_model().live_quality:
            assert quality.hit_rate_low < quality.hits / quality.next_events < quality.hit_rate_high
            assert f"{quality.hit_rate_low:.3f} to {quality.hit_rate_high:.3f}" in text
            assert 10 < quality.recommended_items <= quality.catalogue_items == 200
        admin.promote_canary()
        assert shown() == counts | {status.canary_version: [0, 0]}


def walk(rng, item):
    return (item + rng.choice([1, 2, 3]) if rng.random() < 0.4 else rng.randrange(100)) % 100


@pytest.mark.long
def test_a_swap_to_a_model_trained_on_shuffled_items_fires_an_alert(tmp_path):
    """Each round of synthetic traffic is a minute to promtool."""
    rng, items = random.Random(0), [0]
    for _ in range(11_999):
        items.append(walk(rng, items[-1]))
    for name, column in (("good", items), ("shuffled", rng.sample(items, len(items)))):
        rows = (f"u{n // 20},item-{item},{1_600_000_000 + n}\n" for n, item in enumerate(column))
        (tmp_path / "log.csv").write_text("user,item,timestamp\n" + "".join(rows))
        shape = "--kv", "full", "--width", 32, "--layers", 1, "--window", 8, "--history", 0, "--threads", 1
        ckv("train", tmp_path / "log.csv", *shape, "--epochs", 20, "--out", tmp_path / name)
    last, minutes = {f"user-{n}": n for n in range(100)}, []
    with Server(tmp_path / "good", tmp_path / "store", "--admin-token", ADMIN) as server:
        admin = server.client(token=ADMIN)
        for minute in range(40):
            if minute == 25:
                admin.load_model("shuffled")
            time.sleep(1.25)  # Any faster, and the server would sample few of the later rounds' replies.
            last = {user: walk(rng, item) for user, item in last.items()}
            admin.batch_recommend(
                [
                    RecommendRequest(user_id=u, k=5, events=events_of([i]), include_seen=True)
                    for u, i in last.items()
                ]
            )
            lines = server.get("/metrics")[1].splitlines()
            minutes.append(dict(line.rsplit(" ", 1) for line in lines if line.startswith("ckv_live")))
        bad, good = admin.get_model().live_quality
    print(f"\n{good}\n{bad}")
    assert good.hit_rate_low > 2 * bad.hit_rate_high
    series = [
        {"series": name.replace("{", '{job="ckv", '), "values": " ".join(m.get(name, "_") for m in minutes)}
        for name in set().union(*minutes)
    ]
    firing = [{"labels": f'{{version="{bad.model_version}"}}', "value": 1}]
    checks = [{"expr": "count(ALERTS)", "eval_time": f"{minute}m", "exp_samples": []} for minute in range(25)]
    query = 'count by (version) (ALERTS{alertname="CkvHitRateFell", alertstate="firing"})'
    checks.append({"expr": query, "eval_time": "39m", "exp_samples": firing})
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [case]}))
    command = [program("promtool"), "test", "rules", tmp_path / "tests.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
