"""The click half of the quality benchmark, on a synthetic stand-in for MovieLens-100K."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ckv.quality import _sizes
from ckv_models.rules import Rules
from ckv_offline.data.impressions import Impressions
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.quality import click_cells, click_models, click_scores, run
from ckv_offline.tasks.click.settings import ClickSettings
from click_harness import ITEMS, synthetic_rows


def test_every_variant_is_measured_drawn_and_not_trained_twice(tmp_path, monkeypatch):
    (data := tmp_path / "data" / "ml-100k").mkdir(parents=True)
    rows = synthetic_rows(24, 20)
    (data / "u.data").write_text("".join(f"{u}\t{i}\t{2 + 2 * c}\t{t}\n" for u, i, t, c, _ in rows))
    (data / "u.item").write_bytes(
        "".join(f"{i}|Café||||{'0|' * (i % 4)}1\n" for i in range(ITEMS)).encode("latin-1")
    )
    monkeypatch.setattr(click_scores, "_FEWEST_CASES", 10)
    subject = click_models.ClickSubject("ml-100k", "twin", ClickSettings(width=16, window=8, epochs=1))
    deep = click_models.ClickSubject("ml-100k", "hstu", replace(subject.settings, model="hstu"))
    pair = {name: click_cells.ALL_VARIANTS[name] for name in ("full", "collective")}
    suite = click_cells.suite_of([(subject, click_cells.ALL_VARIANTS), (deep, pair)])
    artifacts = ArtifactCache(tmp_path / "data", tmp_path / "out", torch.device("cpu"), _sizes)
    benchmark = run.QualityBenchmark([suite], artifacts.out)
    results = benchmark.run(suite.cells, artifacts)
    found = {name.rpartition("/")[2]: result for name, result in results.items() if "/twin/" in name}
    assert [found[name]["bytes_per_event"] for name in ("full", "int8", "collective", "pool-only")] == [
        66,
        38,
        2,
        6,
    ]
    assert {result["full_auc"] for result in found.values()} == {found["full"]["auc"]}
    assert found["popularity"]["auc"] == found["full"]["popularity"]["auc"]
    assert sum(band["cases"] for band in found["collective"]["by_length"].values()) <= found["full"]["cases"]
    text = benchmark.report(results)
    assert f"{found['collective']['auc']:.4f}" in text and "Not measured" not in text

    for maker in ("train_bundle", "compress_bundle", "ClickTrainer"):
        monkeypatch.setattr(click_models, maker, lambda *_: pytest.fail("it trained again"))
    assert benchmark.run(suite.cells, artifacts) == results


def test_the_last_label_is_from_an_earlier_time_and_the_same_user():
    user, time, label = np.array([(0, 1, 1), (0, 1, 1), (0, 2, 1), (0, 2, 0), (0, 3, 0), (1, 4, 0)]).T
    rows = {"user": user, "item": user * 0, "time": time, "counts": label > 0, "labelled": label >= 0}
    log = Impressions.from_rows(["a", "b"], ["x"], rows, Rules(), {})
    assert click_scores.like_the_last(log).tolist() == [False, False, True, False, True, False]
