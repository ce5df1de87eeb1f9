"""The chart, the Envoy configuration and the Dockerfile, under their own checkers. No cluster runs."""

import json
import re
import shutil
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from ckv_loadtest.local_valkey import free_port
from ckv_server.settings import ServerSettings
from collectivekv import Client, ClientError
from envoy_harness import Replica, envoy
from service_harness import eventually, program, shell
from valkey_harness import works

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm" / "collectivekv"
LEAST = "image.repository=example/ckv,models.claim=models,secrets.appToken=app"
RETRAINING = "retraining.enabled=true,secrets.adminToken=admin"
CASES = {
    "sqlite": ["--set", f"{RETRAINING},tls.secret=tls,http.enabled=true"],
    "cpu": [
        "--set",
        f"{RETRAINING},store.url=valkeys://valkey?ack=replicas,store.caSecret=ca,replicas=3,envoy.enabled=true",
        "--set",
        "http.enabled=true,http.origins={https://a.example,https://b.example}",
    ],
    "gpu": [
        "-f",
        CHART / "values-gpu.yaml",
        "--set",
        "store.url=valkey://valkey,secrets.existing=ours,autoscaling.enabled=true,serviceMonitor.enabled=true",
        "--set",
        "frontends=4,http=null",  # As with an earlier chart's values.
    ],
}


def run(name, *arguments, status=0):
    result = subprocess.run([program(name), *arguments], capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


@pytest.fixture(scope="module")
def charts():
    texts = {
        case: run("helm", "template", "ckv", CHART, "--set", LEAST, *flags) for case, flags in CASES.items()
    }
    return {case: [*filter(None, yaml.safe_load_all(text))] for case, text in texts.items()}


def of_kind(objects, kind):
    return [found for found in objects if found["kind"] == kind]


def pods(objects):
    jobs = [job["spec"]["jobTemplate"] for job in of_kind(objects, "CronJob")]
    return [owner["spec"]["template"] for owner in of_kind(objects, "Deployment") + jobs]


def test_the_chart_passes_helm_and_the_kubernetes_schemas(charts, tmp_path):
    run("helm", "lint", "--strict", CHART, "--set", LEAST)
    built_in = [
        found for objects in charts.values() for found in objects if found["kind"] != "ServiceMonitor"
    ]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(built_in))
    assert run("kubernetes-validate", "--strict", tmp_path / "all.yaml").count(" passed ") == len(built_in)


def test_every_pod_is_confined_and_gets_only_settings_that_exist(charts):
    known = {f"CKV_{field.name.upper()}" for field in fields(ServerSettings)}
    known |= {"CKV_STORE", "CKV_STORE_PASSWORD", "CKV_TARGET", "CKV_TOKEN", "CKV_TLS_CA"}
    specs = [pod["spec"] for objects in charts.values() for pod in pods(objects)]
    assert len(specs) == 6
    for spec in specs:
        [container] = spec["containers"]
        assert spec["enableServiceLinks"] is False and spec["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert {m["name"] for m in container["volumeMounts"]} == {v["name"] for v in spec["volumes"]}
        for variable in container.get("env", ()):
            assert variable["name"] in known or not variable["name"].startswith("CKV_")
            assert ("valueFrom" in variable) == variable["name"].endswith(("TOKEN", "PASSWORD"))


def test_every_selector_finds_one_kind_of_pod(charts):
    for objects in charts.values():
        selectors = [service["spec"]["selector"] for service in of_kind(objects, "Service")]
        selectors += [b["spec"]["selector"]["matchLabels"] for b in of_kind(objects, "PodDisruptionBudget")]
        for selector in selectors:
            assert sum(selector.items() <= p["metadata"]["labels"].items() for p in pods(objects)) == 1
    [monitor] = of_kind(charts["gpu"], "ServiceMonitor")
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    [scraped] = [s for s in of_kind(charts["gpu"], "Service") if wanted <= s["metadata"]["labels"].items()]
    assert monitor["spec"]["endpoints"][0]["port"] in [port["name"] for port in scraped["spec"]["ports"]]


def test_the_stores_url_gains_its_ca_and_a_gpu_pod_its_gpu(charts):
    assert "valkeys://valkey?ack=replicas&tls_ca=/secrets/store/ca.crt" in str(charts["cpu"])
    [server] = pods(charts["gpu"])[0]["spec"]["containers"]
    assert server["resources"]["limits"]["nvidia.com/gpu"] == 1 and server["image"].endswith("-gpu")


def test_the_http_service_leads_to_the_port_that_the_server_opens(charts):
    def server_of(case):
        [spec] = [
            pod["spec"] for pod in pods(charts[case]) if pod["spec"]["containers"][0]["name"] == "server"
        ]
        [container] = spec["containers"]
        return container, {variable["name"]: variable.get("value") for variable in container["env"]}

    [service] = [
        s["spec"] for s in of_kind(charts["cpu"], "Service") if s["metadata"]["name"].endswith("-http")
    ]
    container, env = server_of("cpu")
    port = {"name": service["ports"][0]["targetPort"], "containerPort": int(env["CKV_HTTP_PORT"])}
    assert port in container["ports"] and "server" in service["selector"].values()
    assert ServerSettings(http_origins=env["CKV_HTTP_ORIGINS"]).origins == {
        "https://a.example",
        "https://b.example",
    }
    assert server_of("gpu")[1]["CKV_FRONTENDS"] == "4" and "CKV_HTTP_PORT" not in server_of("gpu")[1]


def test_the_autoscaler_reads_what_the_adapter_offers_from_our_metrics(charts):
    rules = yaml.safe_load((ROOT / "deploy" / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    sources = [rule["seriesQuery"].partition("{")[0] for rule in rules]
    offered = [rule.get("name", {"as": source})["as"] for rule, source in zip(rules, sources, strict=True)]
    [scaler] = of_kind(charts["gpu"], "HorizontalPodAutoscaler")
    assert [metric["pods"]["metric"]["name"] for metric in scaler["spec"]["metrics"]] == offered
    assert set(sources) <= set(re.findall(r"`(ckv_\w+)`", (ROOT / "docs/reference/metrics.md").read_text()))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ("replicas=2", "cannot share SQLite"),
        ("autoscaling.enabled=true", "cannot share SQLite"),
        ("store.url=/data/shared,replicas=2", "must begin with valkey"),
        ("store.url=valkey://:secret@valkey", "not kept secret"),
        ("retraining.enabled=true", "adminToken"),
        ("secrets.appToken=", "appToken"),
        ("frontends=2,workers=2", "choose frontends"),
        ("replicaCount=3", "replicaCount"),
    ],
)
def test_the_chart_refuses_what_cannot_work(values, reason):
    assert reason in run("helm", "template", CHART, "--set", LEAST, "--set", values, status=1)


def test_envoy_accepts_the_charts_configuration(charts, tmp_path):
    [text] = [
        c["data"]["envoy.yaml"] for c in of_kind(charts["cpu"], "ConfigMap") if "envoy.yaml" in c["data"]
    ]
    [headless] = [
        s["metadata"]["name"] for s in of_kind(charts["cpu"], "Service") if "clusterIP" in s["spec"]
    ]
    assert f"address: {headless}.default.svc," in text
    (tmp_path / "envoy.yaml").write_text(text)
    run("envoy", "--mode", "validate", "-c", tmp_path / "envoy.yaml")


@pytest.mark.long
def test_envoys_hook_sends_callers_away_and_lets_running_calls_end(charts, tmp_path):
    [text] = [
        c["data"]["envoy.yaml"] for c in of_kind(charts["cpu"], "ConfigMap") if "envoy.yaml" in c["data"]
    ]
    [spec] = [pod["spec"] for pod in pods(charts["cpu"]) if pod["spec"]["containers"][0]["name"] == "envoy"]
    [container], admin = spec["containers"], str(free_port())
    hook = container["lifecycle"]["preStop"]["exec"]["command"]
    assert 10 < int(re.search(r"sleep (\d+)", hook[2])[1]) < spec["terminationGracePeriodSeconds"]
    with (
        Replica() as replica,
        envoy([replica.port], tmp_path, text.replace("9901", admin), container["args"][2:]) as target,
        Client(target, timeout=120, retries=0) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        running = pool.submit(client.recommend, "slow")
        assert replica.entered.wait(60)
        hook = [re.sub(r"sleep \d+", "true", word).replace("9901", admin) for word in hook]
        assert "200 OK" in run(*hook)
        eventually(lambda: not works(client.recommend, ClientError))
        replica.released.set()
        running.result()


@pytest.mark.parametrize(
    ("flags", "required"),
    [
        ([], "false"),
        (["--is-upgrade"], "true"),
        (["--set", "store.require=true"], "true"),
        (["--is-upgrade", "--set", "store.require=false"], "false"),
        (["--is-upgrade", "--set", "store.require=null"], "true"),  # As with an earlier chart's values.
    ],
)
def test_pods_roll_one_by_one_and_only_an_install_may_make_a_store(flags, required):
    [pod] = pods([*filter(None, yaml.safe_load_all(run("helm", "template", CHART, "--set", LEAST, *flags)))])
    env = {variable["name"]: variable.get("value") for variable in pod["spec"]["containers"][0]["env"]}
    assert (env["CKV_REQUIRE_STORE"], env["CKV_ROLLING_UPDATE"]) == (required, "true")


def test_the_notes_warn_of_pods_that_would_never_start(tmp_path):
    def notes(*flags):
        flags = "--show-only", "templates/notes.yaml", "--set", LEAST, "-f", CHART / "values-gpu.yaml", *flags
        return yaml.safe_load(run("helm", "template", chart, *flags))["notes"]

    chart = shutil.copytree(CHART, tmp_path / "chart")  # `helm template` leaves the notes out.
    (chart / "templates/notes.yaml").write_text(
        'notes: {{ include "collectivekv/templates/NOTES.txt" . | quote }}'
    )
    assert "that node has 2 GPUs" in (warning := notes("--set", RETRAINING))
    assert "GPUs" not in notes("--set", RETRAINING, "--set", re.search("--set '(.*)'", warning)[1]) + notes()
    assert "must be ReadOnlyMany or ReadWriteMany" in notes("--set", "store.url=valkey://valkey")


def test_retraining_finds_out_first_that_it_cannot_roll_a_model_out(tmp_path):
    (tmp_path / "models").touch()  # Permissions would not stop root.
    done = shell(f'ckv() {{ echo called; }}; . "{CHART}/files/retrain.sh"', tmp_path, MODELS="models")
    assert (done.returncode, done.stdout) == (1, "") and "must be able to write models" in done.stderr


@pytest.mark.parametrize(("click", "pools", "status"), [(None, 4096, 3), (None, 0, 0), ({}, 4096, 0)])
def test_retraining_rolls_out_no_model_whose_pools_fail_a_check(tmp_path, click, pools, status):
    (tmp_path / "models").mkdir()
    made = json.dumps({"pool_bytes": pools, "model": {"click": click}})
    ckv = f"""ckv() {{ case "$1 $2" in
        inspect*) echo '{made}';; study*) return 3;; "model load") echo loaded;;
        train*) mkdir "$work/candidate"; touch "$work/candidate/bundle.json";; esac; }}"""
    done = shell(f'{ckv}; . "{CHART}/files/retrain.sh"', tmp_path, MODELS="models")
    assert (done.returncode, "loaded" in done.stdout) == (status, status == 0)


def test_the_package_needs_no_triton_and_no_faiss_that_misreads_our_threshold():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [faiss] = [Requirement(line) for line in needed if line.startswith("faiss")]
    assert "1.14.1" not in faiss.specifier and "triton" not in str(needed)


def test_the_dockerfile_passes_its_linter_and_gets_every_package():
    run("hadolint", ROOT / "Dockerfile")
    packages = re.search(r"(?s)wheel\]\npackages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text())[1]
    needed = {f"!{name}" for name in re.findall(r'"(\w+)/', packages)}
    assert needed and needed <= set((ROOT / ".dockerignore").read_text().split())
