"""The alert rules under promtool, and every query against a real Prometheus that scrapes a server."""

import json
import math
import re
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from ckv_loadtest.local_valkey import free_port
from service_harness import events_of, eventually, program

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy" / "alerts.yml"
DASHBOARD = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())
BUCKET = 'ckv_request_duration_seconds_bucket{{method="Recommend", le="{}"}}'.format

# What each series gains a minute on a healthy server, and what differs when each alert is due.
HEALTHY = {
    'ckv_requests_total{code="OK"}': 1000,
    'ckv_requests_total{code="INVALID_ARGUMENT"}': 500,
    'ckv_requests_total{code="UNAVAILABLE"}': 1,
    'ckv_requests_total{code="RESOURCE_EXHAUSTED"}': 10,
    "ckv_store_errors_total{}": 0,
    "ckv_store_losses_total{}": 0,
    BUCKET(0.25): 995,
    BUCKET(1.0): 1000,
    BUCKET("+Inf"): 1000,
    "ckv_cache_evictions_total{}": 100,
    "ckv_cache_hits_total{}": 900,
    "ckv_cache_misses_total{}": 100,
    'ckv_recommendations_total{source="model"}': 900,
    'ckv_recommendations_total{source="popular"}': 100,
    'ckv_events_total{status="accepted"}': 1000,
    "ckv_unknown_item_events_total{}": 50,
    'ckv_model_swaps_total{result="ok"}': 1,
    'ckv_model_swaps_total{result="refused"}': 0,
    "ckv_worker_restarts_total{}": 0,
    'ckv_drift_users{version="v"}': 100,
    'ckv_drift_weighted_squared_distance{version="v"}': 100,
    'ckv_live_next_events_total{version="v"}': 100,
    'ckv_live_hits_total{version="v"}': 28,
    'ckv_live_next_events_total{version="canary"}': 1,  # Too few to tell.
    'ckv_live_hits_total{version="canary"}': 0,
    'ckv_live_recommended_items{version="v"}': 10,
    'ckv_live_reply_items{version="v"}': 100,
    'ckv_live_catalogue_items{version="v"}': 100_000,
}
TROUBLES = {
    None: {},
    "CkvDown": {},
    "CkvFailing": {'ckv_requests_total{code="UNAVAILABLE"}': 30},
    "CkvStoreFailing": {"ckv_store_errors_total{}": 1},
    "CkvStoreWiped": {"ckv_store_losses_total{}": 1},
    "CkvOverloaded": {'ckv_requests_total{code="RESOURCE_EXHAUSTED"}': 150},
    "CkvSlow": {BUCKET(0.25): 900},
    "CkvCacheTooSmall": {"ckv_cache_evictions_total{}": 600},
    "CkvManyFallbacks": {'ckv_recommendations_total{source="popular"}': 1000},
    "CkvManyUnknownItems": {"ckv_unknown_item_events_total{}": 300},
    "CkvSwapRefused": {'ckv_model_swaps_total{result="refused"}': 1},
    "CkvWorkersRestarting": {"ckv_worker_restarts_total{}": 1},
    "CkvDrift": {'ckv_drift_weighted_squared_distance{version="v"}': 400},
    "CkvHitRateFell": {
        'ckv_live_next_events_total{version="canary"}': 10,
        'ckv_live_hits_total{version="canary"}': 0.4,
    },
    "CkvFewItemsRecommended": {'ckv_live_reply_items{version="v"}': 10_000},
}


def scenario(alert):
    values = {series: f"0+{gain}x60" for series, gain in (HEALTHY | TROUBLES[alert]).items()}
    values['up{job="collectivekv"}'] = f"{int(alert != 'CkvDown')}+0x60"
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    return {
        "interval": "1m",
        "input_series": [
            {"series": name.replace("{", '{instance="a", '), "values": v} for name, v in values.items()
        ],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "50m",
                "exp_samples": firing,
            }
        ],
    }


def test_each_alert_fires_for_its_own_trouble_alone(tmp_path):
    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == TROUBLES.keys() - {None}
    (tmp_path / "tests.yml").write_text(
        json.dumps({"rule_files": [str(ALERTS)], "tests": [*map(scenario, TROUBLES)]})
    )
    for arguments in (["check", "rules", ALERTS], ["test", "rules", tmp_path / "tests.yml"]):
        result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as reply:
        return reply.read().decode()


def test_the_metrics_are_well_formed_and_documented(server):
    text = fetch(server.metrics_url)
    result = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    documented = set(re.findall(r"`(ckv_\w+)`", (ROOT / "docs/reference/metrics.md").read_text()))
    assert set(re.findall(r"# TYPE (ckv_\w+)", text)) == documented


@pytest.fixture
def prometheus(server, tmp_path):
    """Calls the API of a Prometheus that scrapes `server`. The result is None until it is ready."""
    address = f"127.0.0.1:{free_port()}"
    scrape = {"job_name": "collectivekv", "static_configs": [{"targets": [server.metrics_url.split("/")[2]]}]}
    config = {"global": {"scrape_interval": "500ms"}, "rule_files": [str(ALERTS)], "scrape_configs": [scrape]}
    (tmp_path / "config.yml").write_text(json.dumps(config))
    flags = ["--config.file=config.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def call(path, **parameters):
        try:
            return json.loads(fetch(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))[
                "data"
            ]
        except OSError:
            return None

    with subprocess.Popen(
        [program("prometheus"), *flags], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield call
        finally:
            process.kill()


def test_the_dashboards_panels_and_queries_have_ids_and_places_of_their_own():
    panels = DASHBOARD["panels"]
    queries = [(panel["id"], target["refId"]) for panel in panels for target in panel["targets"]]
    places = [panel["gridPos"] for panel in panels]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert len(set(queries)) == len(queries) and len(set(cells)) == len(cells)


def test_every_dashboard_query_and_alert_finds_real_data(client, prometheus):
    def values(query):
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        return [
            float(sample["value"][1])
            for sample in (prometheus("query", query=query) or {"result": []})["result"]
        ]

    def scraped_some_traffic():
        client.recommend("u", events=events_of([1]))
        return (
            sum(values("rate(ckv_batch_size_count[1m])")) > 0
            and sum(values("rate(ckv_cache_hits_total[1m])")) > 0
        )

    eventually(scraped_some_traffic, 120)
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    rules = prometheus("rules")["groups"][0]["rules"]
    queries += [
        re.fullmatch(r"(?s)(.*) (>|==) [\d.]+", rule["query"])[1] for rule in rules
    ]  # Without thresholds.
    assert [query for query in queries if not any(map(math.isfinite, values(query)))] == []
    variable = DASHBOARD["templating"]["list"][1]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
    assert len(prometheus(f"label/{label}/values", **{"match[]": metric})) == 1
