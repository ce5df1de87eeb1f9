"""The benchmark, from its command to its page, on a synthetic log that stands in for a data set."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.metrics.intervals import interval
from ckv_offline.research.artifacts import ArtifactCache, same_settings
from ckv_offline.research.quality import suites
from ckv_offline.research.quality.next_item import ALL_VARIANTS, suite_of
from ckv_offline.research.quality.next_item_models import Int8, Subject
from ckv_offline.research.quality.next_item_scores import Trial
from ckv_offline.tasks.next_item.evaluation import evaluate
from ckv_offline.training.settings import Settings
from ckv_offline.training.trainer import Trainer
from offline_logs import CPU

SUBJECT = Subject("ml-100k", "sasrec", Settings(window=8, epochs=1, distill_epochs=1))
CELL = "next-item/ml-100k/sasrec/"
PAGE = "Before.\n<!-- next-item -->\nstale\n<!-- end -->\n<!-- unknown -->\nkept\n<!-- end -->\n"


def run(root, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suites, "SUITES", (suite_of([(SUBJECT, ALL_VARIANTS)]),))
        command = ["quality", root / "data", "--out", root / "out", "--json", *arguments]
        return json.loads(CliRunner().invoke(cli, list(map(str, command)), catch_exceptions=False).stdout)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("benchmark"), np.random.default_rng(0)
    (root / "data/ml-100k").mkdir(parents=True)
    (root / "data/ml-100k/u.data").write_text(
        "".join(
            f"{user}\t{item}\t3\t{880_000_000 + 100 * step}\n"
            for user in range(1, 41)
            for step, item in enumerate(1 + rng.permutation(40)[:8])
        )
    )
    (root / "docs").mkdir()
    (root / "docs/quality.md").write_text(PAGE)
    return root


@pytest.fixture(scope="module")
def results(root):
    return run(root, "--docs", root / "docs")


def test_the_figures_are_those_of_evaluate_and_the_bytes_those_of_the_engine(root, results):
    artifacts = ArtifactCache(root / "data", root / "out", CPU)
    bundle, full = SUBJECT.compressed(artifacts, "collective"), SUBJECT.full(artifacts)
    expected, ours = (
        evaluate(bundle, SUBJECT.log(artifacts), CPU, incumbent=full),
        results[CELL + "collective"],
    )
    assert ours["ndcg@10"] == expected["model"]["ndcg@10"]
    assert ours["full_ndcg@10"] == pytest.approx(expected["incumbent"]["ndcg@10"])
    assert results[CELL + "popularity"]["ndcg@10"] == expected["popularity"]["ndcg@10"]
    sizes = {"full": 1024, "longer": 1024, "int8": 520, "half": 4, "popularity": 0, "no-history": 0}
    assert {name: results[CELL + name]["bytes_per_event"] for name in ALL_VARIANTS} == (
        dict.fromkeys(ALL_VARIANTS, 8) | sizes
    )
    assert not any(result.get("adopted") for result in results.values())


def test_the_page_is_filled_in_between_its_markers(root, results):
    page = (root / "docs/quality.md").read_text()
    assert f"{results[CELL + 'collective']['ndcg@10']:.4f}" in page and "stale" not in page
    assert page.startswith("Before.") and "\nkept\n" in page
    assert json.loads((root / "docs/benchmarks/quality.json").read_text()) == results
    assert (root / "docs/quality.png").read_bytes().startswith(b"\x89PNG")


def test_a_second_run_trains_nothing(root, results, monkeypatch):
    monkeypatch.delattr(Trainer, "run")
    assert run(root, "--only", "*/longer", "--only", "*/paper-*") == results


def test_a_bundle_is_adopted_only_if_its_events_and_settings_match(root, results, tmp_path, monkeypatch):
    shutil.copytree(root / "out/bundles", tmp_path / "bundles")
    shutil.copytree(root / "data", tmp_path / "data")
    monkeypatch.delattr(Trainer, "run")
    artifacts = ArtifactCache(root / "data", tmp_path, CPU)
    assert artifacts.adopted(SUBJECT.compressed(artifacts, "collective"))
    for change in ({"seed": 1}, {"epochs": 2}, {"teacher_weight": 0.5}, {"code": "paper"}):
        with pytest.raises(AttributeError, match="run"):
            replace(SUBJECT, settings=replace(SUBJECT.settings, **change)).compressed(artifacts, "collective")
    with open(tmp_path / "data/ml-100k/u.data", "a") as file:
        file.write("1\t1\t3\t890000000\n")
    with pytest.raises(AttributeError, match="run"):
        SUBJECT.full(ArtifactCache(tmp_path / "data", tmp_path, CPU))


def test_a_setting_that_a_record_lacks_counts_as_it_was_in_the_first_release():
    assert same_settings({"methods": {}}, Settings(optimizer="adamw"))
    assert not same_settings({}, Settings(optimizer="adamw", seed=1)) and not same_settings({}, Settings())


def test_what_is_missing_is_named(root, tmp_path):
    with pytest.raises(InputError, match="has no folder named ml-100k"):
        run(tmp_path)
    with pytest.raises(InputError, match="no cell's name matches 'nothing'"):
        run(root, "--only", "nothing")
    (tmp_path / "data/ml-100k").mkdir(parents=True)
    with pytest.raises(InputError, match=r"holds no u\.data"):
        run(tmp_path)


def test_a_cache_that_loses_the_history_is_found_worse(collective, full, log, tmp_path):
    collective.save(tmp_path / "b")
    wrecked = Bundle.load(tmp_path / "b")
    wrecked.model.blocks[0].values.rows.zero_()
    trial = Trial(ArtifactCache(tmp_path, tmp_path, CPU), full, log)
    figures = trial.figures(trial.ranks(wrecked))
    assert (
        figures["interval_95"][0]
        < figures["ndcg@10"] - figures["full_ndcg@10"]
        < figures["interval_95"][1]
        < 0
    )
    assert figures["hard"]["cases"] == ((trial.popularity >= 10) & (trial.last_item >= 10)).sum()
    assert sum(band["cases"] for band in figures["by_length"].values()) == figures["cases"]


def test_the_interval_counts_users_and_not_cases():
    values = np.random.default_rng(0).normal(size=400)
    repeated, users = np.repeat(values, 10), np.repeat(np.arange(400), 10)
    low, high = interval(lambda weights: np.average(repeated, weights=weights), users)
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)


def test_int8_is_off_by_half_a_step_at_most():
    vectors = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(0))
    error = (Int8()(vectors) - vectors).abs() / vectors.abs().amax(-1, keepdim=True) * 127
    assert 0.4 < error.max() < 0.51
