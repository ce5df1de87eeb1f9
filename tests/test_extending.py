"""A new task, head, column or study takes one registry line. This file stands in for the new module."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ckv_models.bundle import Bundle
from ckv_models.cache_layout import COLUMNS, CacheLayout, Column
from ckv_models.errors import InputError
from ckv_models.heads import HEADS, DotProductHead
from ckv_models.synthetic import random_bundle
from ckv_offline.data.synthetic import write_synthetic_log
from ckv_offline.research.studies import run
from ckv_offline.research.studies.finding import Finding, NoChange
from ckv_offline.research.studies.options import StudyOptions
from ckv_offline.tasks import TASKS
from ckv_offline.tasks.next_item.task import NextItemTask
from ckv_server.engine.filters import Filter
from ckv_server.serving import snapshots
from ckv_store.events import HistoryVersion
from ckv_vllm.exported import export
from engine_harness import ITEMS, Harness, bundle_of, recompute
from service_harness import ckv
from study_models import blank, random_log


class BiasedHead(DotProductHead):
    def __init__(self, config, embedding):
        super().__init__(config, embedding)
        self.bias = torch.nn.Parameter(torch.randn(config.items))

    def scores(self, users, trails=()):
        return super().scores(users) + self.bias


class BackwardsTask(NextItemTask):
    name = "backwards"

    def read(self, events, reading, items=None):
        log = super().read(events, reading, items)
        return replace(log, items=log.items[::-1].copy())

    def evaluate(self, bundle, data, device, how):
        return super().evaluate(bundle, data, device, how) | {"task": self.name}


def test_a_new_head_is_saved_served_and_filtered(monkeypatch, tmp_path):
    monkeypatch.setitem(HEADS, "biased", BiasedHead)
    random_bundle(replace(bundle_of("sasrec", "default").config, head="biased")).save(tmp_path / "bundle")
    bundle, history = Bundle.load(tmp_path / "bundle"), [(0, 3), (1, 4)]
    harness = Harness(bundle, backend="torch")
    harness.engine.warm_up()
    vector, _ = harness.request({"u": history}, 2)["u"]
    expected = (
        bundle.model.item_vectors @ recompute(bundle.model, history, 2)[0] + bundle.model.output_head.bias
    )
    even = np.arange(0, ITEMS, 2, dtype=np.int32)
    [found] = harness.engine.search.search(vector[None], [Filter(5, seen=even[:9], allowed=even)])
    assert found.items.tolist() == even[9:][expected[even[9:]].topk(5).indices].tolist()
    np.testing.assert_allclose(found.scores, expected[found.items], atol=1e-4)
    with pytest.raises(InputError, match="only the dot-product head"):
        export(bundle, tmp_path / "export")


def test_a_new_column_is_stepped_rebuilt_saved_and_counted(monkeypatch):
    bundle = bundle_of("sasrec", "default")
    before = CacheLayout(bundle.config)
    monkeypatch.setitem(
        COLUMNS, "item", Column(lambda config: torch.int16, lambda model, items, ticks: items)
    )
    harness = Harness(bundle, page_size=4)
    engine = harness.engine
    assert engine.layout.event_bytes == before.event_bytes + 2 and engine.layout.name != before.name
    for events in (
        [(n, n) for n in range(40)],
        [(41, 41)],
        [(40, 40)],
    ):  # A rebuild, a step, and a late event.
        harness.request({"u": events}, 50)
    held = replace(engine.snapshot(engine.cache.peek("u")), history_version=HistoryVersion(1, bytes(16)))
    items = snapshots.unpack(snapshots.pack(held), engine).records.columns["item"].tolist()
    assert items == [*range(42)][-len(items) :] and len(items) >= engine.layout.kept_events


def test_a_new_task_trains_compresses_and_evaluates(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "backwards", SimpleNamespace(TASK=BackwardsTask()))
    monkeypatch.setitem(TASKS, "backwards", "backwards")
    write_synthetic_log(log := tmp_path / "log.csv", 30)
    (tmp_path / "c.toml").write_text('task = "backwards"\nwidth = 8\nepochs = 1\nkv = "full"')
    ckv("train", log, "--config", tmp_path / "c.toml", "--out", tmp_path / "full")
    ckv("compress", tmp_path / "full", log, "--min-quality", 0.01, "--out", tmp_path / "model")
    result = ckv("evaluate", tmp_path / "model", log)
    assert (result["task"], result["trained_on_test"]) == ("backwards", False)


def test_a_new_study_is_run_and_reported(monkeypatch, tmp_path):
    def count(context):
        return Finding(
            ("Counted.", "No more."), {"items": context.config.items}, {}, None, NoChange("It only counts.")
        )

    module = SimpleNamespace(QUESTION="How many items are there?", run=count)
    monkeypatch.setitem(sys.modules, "ckv_offline.research.studies.item_count", module)
    bundle = blank(50)
    results = run.study(bundle, random_log(bundle), StudyOptions(names=("item-count",)), tmp_path)
    assert results["studies"]["item-count"]["figures"] == {"items": 50}
    assert module.QUESTION in (tmp_path / "report.html").read_text()
