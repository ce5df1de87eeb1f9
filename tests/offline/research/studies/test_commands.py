"""`ckv study`, `ckv compress --plan` and the gate, as a user meets them."""

import csv
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.splits import split_of
from ckv_offline.files.event_file import read_histories
from ckv_offline.metrics.intervals import Estimate
from ckv_offline.research.studies import information
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.options import NAMES, USUAL, StudyOptions
from ckv_offline.research.studies.rate_distortion import _compared
from ckv_offline.research.studies.run import study
from ckv_offline.tasks.next_item.task import clearly_below
from offline_logs import shoppers
from study_models import blank, random_log

ODD_IDS = ["<script>alert(1)</script>", '"><img src=x>', "$\\frac{$", "{{ 7 * 7 }}", "007", "=1+1", "é&amp;"]


def ckv(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A model, and a log drawn from its own predictions, so that it ranks well without training."""
    folder, bundle = tmp_path_factory.mktemp("inputs"), blank(60)
    bundle.item_ids[: len(ODD_IDS)] = ODD_IDS
    for block in bundle.model.blocks:
        block.output.weight.mul_(4)
    generator = torch.Generator().manual_seed(0)
    items = torch.randint(60, (400, 3), generator=generator)
    for _ in range(17):
        scores = bundle.model(items, outputs=1)[:, 0] @ bundle.model.item_vectors.T
        scores = scores.scatter(1, items, -torch.inf)
        items = torch.cat((items, scores.softmax(1).multinomial(1, generator=generator)), 1)
    bundle.save(folder / "full")
    with open(folder / "events.csv", "w", newline="", encoding="utf-8") as file:
        rows = [(user, bundle.item_ids[item]) for user, row in enumerate(items.tolist()) for item in row]
        csv.writer(file).writerows([("user_id", "item_id"), *rows])
    return folder / "full", folder / "events.csv"


@pytest.fixture(scope="module")
def studied(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    result = ckv("study", *inputs, "--out", out, "--sample", 3000, "--gate", "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout) == json.loads((out / "results.json").read_text())
    return out, json.loads(result.stdout)


@pytest.fixture(scope="module")
def compressed(inputs, studied, tmp_path_factory):
    out = tmp_path_factory.mktemp("compressed") / "bundle"
    result = ckv("compress", *inputs, "--out", out, "--plan", studied[0] / "plan.json", "--epochs", 0)
    assert result.exit_code == 0
    assert "Gate passed" in result.stderr
    return out


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_every_study_has_figures_a_control_and_one_outcome(studied):
    _, results = studied
    assert tuple(results["studies"]) == USUAL
    for entry in results["studies"].values():
        assert entry["figures"] and entry["control"] and entry["proposal"] and entry["reason"]
        assert (entry["outcome"] == "check") == (entry["passed"] is not None)
        assert (entry["outcome"] == "setting") == bool(entry["validation"] and entry["validation"]["kept"])
    assert results["failed_gates"] == []
    nats = results["studies"]["information"]["figures"]["infonce_nats"]
    assert nats["compressed"]["value"] == pytest.approx(nats["full"]["value"], rel=0.1)
    assert nats["last_item_only"]["high"] < nats["full"]["low"]


def test_the_self_test_passes_ours_and_fails_sliced_information(studied):
    found = studied[1]["studies"]["self-test"]["figures"]
    assert found["failed"]["InfoNCE-anchor"] == found["failed"]["InfoBridge"] == []
    assert "duplicated coordinates" in found["failed"]["sliced MI"]
    assert min(found["validated_nats"]["InfoNCE-anchor"], found["validated_nats"]["InfoBridge"]) >= 2


def test_the_report_stands_alone_and_item_ids_stay_text(studied):
    page = Page((studied[0] / "report.html").read_text("utf-8"))
    links = [
        value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")
    ]
    assert sum(link.startswith("data:image/svg+xml") for link in links) == len(USUAL)
    assert all(link.startswith(("data:", "#")) for link in links)
    assert "script" not in {tag for tag, _ in page.tags}
    assert set(ODD_IDS) <= set(page.texts)
    assert page.texts.index("What to do") < page.texts.index("What failed") < page.texts.index("Plan")


def test_compression_follows_the_plan(studied, compressed):
    plan = json.loads((studied[0] / "plan.json").read_text())
    assert studied[1]["studies"][plan["decided_by"]]["outcome"] == "setting"
    found = json.loads(ckv("inspect", compressed, "--json").stdout)
    assert found["model"]["codes"] == plan["codes"]
    assert found["kv_bytes_per_event"] == plan["kv_bytes_per_event"] <= 6
    default, ours = studied[1]["saving"].values()
    assert (default["kv_bytes_per_event"], ours["kv_bytes_per_event"]) == (8, plan["kv_bytes_per_event"])
    assert f"{plan['kv_bytes_per_event']} bytes an event against 8" in studied[1]["summary"]["saves"][0]
    assert plan["codes"][0] != plan["codes"][1]


def test_a_compressed_bundle_is_examined_whether_given_or_studied(inputs, compressed, tmp_path):
    common = (inputs[1], "--out", tmp_path, "--only", "Pool_Health, readout", "--json")
    for arguments in ((inputs[0], *common, "--compressed", compressed), (compressed, *common)):
        results = json.loads(ckv("study", *arguments).stdout)
        assert list(results["studies"]) == ["pool-health", "readout"]
        assert results["compressed_model"]["model_version"] == Bundle.load(compressed).version
        assert results["plan"]["decided_by"] == "default"
        assert results["studies"]["readout"]["figures"]["accuracy"]["layer 1"]["indices"] == 1


def test_a_study_measures_the_same_alone(inputs, studied, tmp_path):
    result = ckv("study", *inputs, "--out", tmp_path, "--sample", 3000, "--only", "pid", "--json")
    alone, among = json.loads(result.stdout)["studies"]["pid"], studied[1]["studies"]["pid"]
    assert (alone["figures"], alone["control"]) == (among["figures"], among["control"])


def test_a_failed_check_ends_in_status_3_only_with_the_gate(inputs, compressed, tmp_path):
    bundle = Bundle.load(compressed)
    bundle.model.blocks[1].values.rows[0, 2:] += 100
    bundle.save(tmp_path / "collapsed")
    flags = (inputs[1], "--only", "quick", "--sample", 1000, "--out", tmp_path / "study")
    assert ckv("study", compressed, *flags, "--gate").exit_code == 0
    assert ckv("study", tmp_path / "collapsed", *flags).exit_code == 0
    result = ckv("study", tmp_path / "collapsed", *flags, "--gate")
    assert result.exit_code == 3 and "Gate failed: pool-health" in result.stderr
    assert "What failed\n  pool-health: Few rows are in use in layer 2" in result.stdout
    assert (
        "Few rows are in use"
        in (tmp_path / "study/report.html").read_text("utf-8").partition("</section>")[0]
    )


def test_a_failed_gate_says_so_and_keeps_the_bundle(inputs, studied, tmp_path):
    plan = json.loads((studied[0] / "plan.json").read_text())
    plan["codes"] = [{"keys": {"pool_size": 2}, "values": {"pool_size": 2}}] * 2
    (tmp_path / "plan.json").write_text(json.dumps(plan), "utf-8-sig")
    arguments = (
        "compress",
        *inputs,
        "--out",
        tmp_path / "out",
        "--plan",
        tmp_path / "plan.json",
        "--epochs",
        0,
    )
    result = ckv(*arguments, "--json")
    assert result.exit_code == 3
    assert "Gate failed" in result.stderr and "below the required 95%" in result.stderr
    assert json.loads(result.stdout)["model_version"] == Bundle.load(tmp_path / "out").version
    assert ckv(*arguments, "--min-quality", 0.1).exit_code == 0


@pytest.mark.parametrize("users", [3, 10, 40, 300])
def test_noise_alone_seldom_fails_the_gate(users):
    ranks = torch.from_numpy(np.random.default_rng(0).geometric(0.05, size=(500, 2, users)) - 1.0)
    assert np.mean([clearly_below(ours, full, 0.95) for ours, full in ranks]) < 0.025


def test_a_real_loss_fails_the_gate_from_five_users():
    lost, found = torch.full((5,), torch.inf), torch.zeros(5)
    assert clearly_below(lost, found, 0.95)
    assert not clearly_below(lost[:3], found[:3], 0.95)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: [plan], "is not a plan"),
        (lambda plan: {**plan, "format": "collectivekv-study"}, "is not a plan"),
        (lambda plan: {**plan, "format_version": 3}, "upgrade collectivekv"),
        (lambda plan: {**plan, "codes": plan["codes"][:1]}, "is for 1 layers, and the model has 2"),
        (lambda plan: {**plan, "codes": [{"keys": {"stages": 9}, "values": {}}] * 2}, "stages must be"),
        (lambda plan: {**plan, "codes": None}, "needs a list of codes"),
        (lambda plan: plan, "over the budget"),
    ],
)
def test_bad_plans_are_refused(inputs, studied, tmp_path, change, message):
    (tmp_path / "plan.json").write_text(
        json.dumps(change(json.loads((studied[0] / "plan.json").read_text())))
    )
    with pytest.raises(InputError, match=message):
        ckv(
            "compress",
            *inputs,
            "--out",
            tmp_path / "out",
            "--plan",
            tmp_path / "plan.json",
            "--budget",
            0.001,
        )
    assert not (tmp_path / "out").exists()


def test_bad_study_inputs_are_refused(inputs, tmp_path):
    bundle, events = inputs
    few = tmp_path / "few.csv"
    few.write_text("".join(events.read_text("utf-8").splitlines(keepends=True)[:100]), "utf-8")
    shutil.copytree(bundle, tmp_path / "bundle")
    for arguments, message in [
        ((events, "--only", "svd,tea-leaves"), "no study called 'tea-leaves'"),
        ((events, "--bytes", "1"), "from 2 to 16"),
        ((events, "--compressed", bundle), "has a full cache"),
        ((events, "--out", few), "cannot create"),
        ((events, "--out", tmp_path / "bundle"), "holds a model bundle"),
        ((few,), "too small to study"),
    ]:
        with pytest.raises(InputError, match=message):
            ckv("study", bundle, "--out", tmp_path / "out", *arguments)


def test_the_smallest_model_and_log_get_a_report(tmp_path):
    bundle = blank(3, layers=1, width=2, heads=1, window=1)
    options = StudyOptions(tuple(name for name in NAMES if name != "self-test"), budgets=(2,), max_pool=16)
    results = study(bundle, random_log(bundle, users=20, length=4), options, tmp_path)
    assert results["plan"]["kv_bytes_per_event"] <= 2
    assert results["studies"]["information"]["proposal"] == "inconclusive"
    assert results["failed_gates"] == []


def test_the_verdict_starts_with_accuracy_memory_and_time(inputs, studied, compressed):
    full, ours = studied[1]["trade_off"].values()
    made = json.loads(ckv("inspect", compressed, "--json").stdout)
    assert full["ndcg@10"] == pytest.approx(made["training"]["collective"]["full_validation"]["ndcg@10"])
    assert (ours["bytes_per_user"], ours["pool_bytes"]) == (
        made["resident_bytes_per_user"],
        made["pool_bytes"],
    )
    assert ours["bytes_per_user"] < full["bytes_per_user"] and min(ours["step_us"], full["step_us"]) > 0
    for line, word in zip(studied[1]["verdict"], ("NDCG@10", "bytes", "µs"), strict=False):
        assert word in line


def test_the_headline_makes_no_claim_from_noise():
    assert "41%" not in _compared(2e-5, 3.4e-5, Estimate(0.41, 0.3, 0.5))
    assert "is 0.00012 nats, 41% less" in _compared(1.2e-4, 2e-4, Estimate(0.41, 0.3, 0.5))
    assert "not clearly different" in _compared(0.09, 0.1, Estimate(0.1, -0.1, 0.3))


def test_a_compressed_model_that_knows_more_than_the_full_one_does_not_pass(inputs):
    knowing, ignorant = Bundle.load(inputs[0]), Bundle.load(inputs[0])
    for block in ignorant.model.blocks:
        block.output.weight.mul_(0.25)
    log, options = split_of(knowing, read_histories(inputs[1])).train, StudyOptions(sample=3000)
    with torch.no_grad():
        start = replace(knowing, model=StudyContext(knowing, log, options).compressed)
        finding = information.run(StudyContext(ignorant, log, options, start))
    assert finding.control["lost_nats"].high < 0
    assert finding.outcome.inconclusive and "cannot add information" in finding.summary[1]


@pytest.mark.parametrize(
    "command", ["compress FULL EVENTS --epochs 0", "train EVENTS --warm-start FULL --epochs 1"]
)
def test_a_bundle_that_is_both_input_and_output_is_kept(inputs, tmp_path, caplog, command):
    path = shutil.copytree(inputs[0], tmp_path / "model")
    version = Bundle.load(path).version
    words = [{"FULL": path, "EVENTS": inputs[1]}.get(word, word) for word in command.split()]
    with pytest.raises(InputError):
        ckv(*words, "--out", path, "--user-col", "absent")
    assert [*tmp_path.iterdir()] == [path]
    ckv(*words, "--out", tmp_path / "model/../model")
    assert Bundle.load(path).config.codes and f"kept in {path}-{version}" in caplog.text
    assert Bundle.load(tmp_path / f"model-{version}").version == version


@pytest.mark.parametrize("model", ["sasrec", "hstu"])
def test_a_model_with_a_history_head_gets_its_trade_off(tmp_path, model):
    rows = [(user, *event) for user, events in shoppers(60).items() for event in events]
    lines = [f"{user},{item},{1_700_000_000 + time}" for user, item, time in rows]
    (events := tmp_path / "events.csv").write_text("\n".join(["user,item,time", *lines]))
    small = ("--model", model, "--width", 16, "--window", 16, "--epochs", 1, "--kv", "full")
    made = json.loads(ckv("train", events, *small, "--out", tmp_path / "full", "--json").stdout)
    assert made["model"]["history"]
    flags = ("--only", "svd", "--sample", 1000, "--out", tmp_path / "study", "--json")
    full, ours = json.loads(ckv("study", tmp_path / "full", events, *flags).stdout)["trade_off"].values()
    assert ours["ndcg@10"] == pytest.approx(full["ndcg@10"], rel=0.1) and full["ndcg@10"] > 0.3
    assert ours["bytes_per_user"] < full["bytes_per_user"]
