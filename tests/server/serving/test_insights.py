"""Explanations, onboarding, the deletion audit and drift, against one real server."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from ckv.main import cli
from ckv_loadtest.deletion_audit import audit, draw_cases
from ckv_models.drift import DriftReference
from ckv_models.errors import InputError
from ckv_offline.insights.explanation import explain
from ckv_offline.insights.onboarding import onboard
from ckv_offline.insights.onboarding_trial import serve
from ckv_offline.insights.tastes import learn_tastes
from ckv_store.events import RESERVED_PREFIX
from collectivekv import Event
from offline_logs import START, at, histories_of, random_users
from service_harness import ADMIN, ITEMS, Server, ckv, events_of, program, small_bundle

ALERTS = Path(__file__).parents[3] / "deploy" / "alerts.yml"
REFERENCE = DriftReference(torch.zeros(32), torch.eye(32))
LOG = histories_of(random_users(users=8, items=ITEMS, longest=70))


@pytest.fixture(scope="module")
def hstu():
    return replace(small_bundle(kind="hstu"), drift=REFERENCE)


@pytest.fixture(scope="module")
def server(hstu, store_path, tmp_path_factory):
    models = tmp_path_factory.mktemp("insights")
    hstu.save(models / "first")
    replace(hstu, training={"another": "version"}).save(models / "second")
    with Server(models / "first", store_path, "--admin-token", ADMIN) as running:
        yield running


def test_the_explained_scores_are_the_served_ones(hstu, client, user):
    items = np.random.default_rng(0).integers(ITEMS, size=60).tolist()  # Past the receptive field of 47.
    log = histories_of({user: [f"item-{item}" for item in items]})
    result = explain(hstu, log, user, "item-7", 3, at(5000))
    events = events_of(items, first_time=START)
    whole, alone = (
        client.rank(name, ["item-7"], events=some, time=START + 5000).items[0].score
        for name, some in ((user, events), (f"{user}-alone", events[-1:]))
    )
    assert (result["score"], result["last_item_score"]) == pytest.approx((whole, alone), abs=1e-4)
    assert result["events_too_old"] == 13 and abs(whole - alone) > 0.01


def test_an_explanation_from_the_server_has_its_ranks_and_scores(hstu, server, client, user, tmp_path):
    items = np.random.default_rng(1).integers(ITEMS // 2, size=1100).tolist()  # Two pages.
    client.ingest(events_of([*items, "unknown"], user, START))
    served, fallback = client.recommend(user, ITEMS, time=START + 5000).items, client.recommend(k=ITEMS).items
    hstu.save(tmp_path / "served")
    small_bundle(1).save(tmp_path / "other")
    flags = ["--user", user, "--item", served[6].item_id, "--parts", "1", "--target", server.target]
    result = ckv("explain", tmp_path / "served", *flags, "--at", START + 5000)
    assert (result["rank"], result["ranked_items"]) == (7, len(served))
    assert result["score"] == pytest.approx(served[6].score, abs=1e-4)
    cold = fallback[result["no_history_rank"] - 1]
    assert (cold.item_id, cold.score) == (served[6].item_id, pytest.approx(result["no_history_score"]))
    other = CliRunner().invoke(cli, ["explain", str(tmp_path / "other"), *flags])
    assert f"gives this user model {hstu.version}" in other.stderr and "it ranks" in other.stdout
    assert "not both" in CliRunner().invoke(cli, ["explain", "served", "log.csv", *flags]).stderr
    with pytest.raises(InputError, match="no event that counts"):
        ckv("explain", tmp_path / "served", *flags, "--user", "nobody")


@pytest.mark.parametrize("yes", [[], ["item-3", "item-9"]])
def test_the_server_answers_an_onboarding_request_as_the_simulation_does(hstu, client, yes):
    request = onboard(hstu, LOG, 1, yes, ["item-5"], 10)["request"]
    events = [Event(**event) for event in request["events"]]
    reply = client.recommend(k=request["k"], events=events, allow=request["allow"]["item_ids"])
    given = (*((hstu.item_index[item], True) for item in yes), (5, False))
    tastes = learn_tastes(hstu, LOG.known_to(hstu.item_index), list(dict(given)))
    assert reply.item_ids == [f"item-{item}" for item in serve(hstu, tastes, given, 0).tops(set())[0]]


def test_the_audit_passes_and_its_control_fails(hstu, client, store_path):
    result = audit(client, store_path, draw_cases(hstu, LOG, 8, 0.3, seed=0))
    assert result["passed"] and result["after_deletion"]["largest_score_gap"] < 1e-4
    control = result["control"]
    assert control["same_history"] == control["same_seen_items"] == control["same_scores"] == 0
    assert control["ids_on_disk"] and 0 < result["quality"]["top_10_overlap"] < 1


def test_the_audit_catches_scores_that_outlive_a_deletion(hstu, server, store_path):
    client, replies = server.client(token=ADMIN), {}
    rank = client.rank
    client.rank = lambda user, *more, **named: replies.setdefault(user, rank(user, *more, **named))
    result = audit(client, store_path, draw_cases(hstu, LOG, 2, 0.3, seed=0))
    after = result["after_deletion"]
    assert (result["passed"], after["same_history"], after["same_scores"]) == (False, 1, 0)


def test_drift_counts_real_users_once_and_starts_again_at_a_swap(server, client):
    client.load_model("second")
    assert server.metric("ckv_drift_users") == 0
    for user in [*range(31), *[0] * 5, f"{RESERVED_PREFIX}1", ""]:
        client.recommend(str(user), events=events_of([4], first_time=START), time=START)
    client.delete_user("0")
    assert server.metric("ckv_drift_users") == 30
    assert server.metric("ckv_drift_weighted_squared_distance") > 30 * 10  # About the width, for each.
    client.rollback_model()
    assert server.metric("ckv_drift_users") == server.metric("ckv_drift_weighted_squared_distance") == 0


def test_the_drift_alert_pools_the_replicas_of_each_model(tmp_path):
    def scenario(fires, *replicas):
        series = [
            {"series": f'ckv_drift_{name}{{instance="{n}", version="{version}"}}', "values": f"{value}+0x40"}
            for n, (version, users, squared) in enumerate(replicas)
            for name, value in (("users", users), ("weighted_squared_distance", users * squared))
        ]
        expected = [{"labels": f'{{version="{fires}"}}', "value": 1}] if fires else []
        query = 'count by (version) (ALERTS{alertname="CkvDrift", alertstate="firing"})'
        check = {"expr": query, "eval_time": "35m", "exp_samples": expected}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    scenarios = [
        scenario(None, *[("a", 1024, 1)] * 5),  # Distances are averaged, not added.
        scenario(None, ("a", 40, 4)),  # Too few users to be sure.
        scenario("a", *[("a", 40, 4)] * 5),
        scenario(None, ("a", 40, 9), ("a", 1024, 1)),
        scenario("old", ("old", 1024, 4), ("new", 1024, 0)),
    ]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": scenarios}))
    command = [program("promtool"), "test", "rules", tmp_path / "tests.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
