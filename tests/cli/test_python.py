"""`import ckv`, beside the commands and a real server."""

import logging
import pickle
import random
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import ckv
from ckv_models.config import ModelConfig, choose_codes
from ckv_models.synthetic import random_bundle
from ckv_offline.data.synthetic import write_synthetic_log
from click_harness import click_bundle
from collectivekv import Event, TagFilter
from service_harness import Server, scored
from service_harness import ckv as command

TINY = {"width": 16, "layers": 1, "window": 8, "epochs": 1, "kv": "full"}
NOW = 1_700_100_000
CATALOGUE = pd.DataFrame(
    {"item_id": f"item-{n}", "brand": f"b{n % 4}", "tags": "sale" * (n % 3 == 0), "hidden": n == 5}
    for n in range(60)
)
REQUESTS = [
    {},
    {"include_seen": True, "k": 30},
    {"exclude_item_ids": ["item-1", "item-2"], "tags": TagFilter(none_of=["brand:b0"])},
    {"allow": [f"item-{n}" for n in range(3, 9)], "include_seen": True},
    {"max_per_tag": {"brand:": 2}, "boosts": {"sale": 0.5}, "include_tags": True},
]


def bundle_of(kind, **more):
    shape = (60, kind, 16, 2, 2, 5, 1 + 20 * (kind == "hstu"))
    codes = choose_codes(ModelConfig(*shape), "default")
    return random_bundle(ModelConfig(*shape, codes=codes, **more))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    write_synthetic_log(path := tmp_path_factory.mktemp("log") / "events.csv", 40)
    return path


@pytest.fixture(scope="module")
def model(log):
    return ckv.train(pd.read_csv(log), **TINY)


def test_it_trains_and_evaluates_as_the_commands_do(model, log, tmp_path, capsys):
    flags = [f"--{name}={value}" for name, value in TINY.items()]
    assert command("train", log, *flags, "--out", tmp_path / "cli")["model_version"] == model.version
    model.save(tmp_path / "saved")
    assert ckv.load(tmp_path / "saved").version == pickle.loads(pickle.dumps(model)).version == model.version
    after = datetime(2023, 11, 24, tzinfo=UTC)
    printed = command(
        "evaluate", tmp_path / "cli", log, "--k", 5, "--after", after, "--incumbent", tmp_path / "cli"
    )
    assert ckv.evaluate(model, pl.read_csv(log), k=5, after=after, incumbent=model, items=None) == printed
    assert capsys.readouterr().out == ""


def test_it_shows_its_progress_and_leaves_the_process_as_it_was(model, log, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    torch.set_flush_denormal(False)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        later = ckv.train(log, warm_start=model, epochs=1, threads=threads + 1, visits=False)
    assert later.version != model.version and "epoch 1/1" in capsys.readouterr().err
    assert torch.equal(state, torch.get_rng_state()) and torch.get_num_threads() == threads
    assert sys.float_info.min / 2 > 0 and not logging.getLogger("ckv_offline").handlers


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda m, log: ckv.train(log, epoch=1),
            TypeError,
            "unexpected argument 'epoch'; did you mean 'epochs'",
        ),
        (lambda m, log: ckv.train(log, epochs=1.5), ValueError, "--epochs.*not a valid integer"),
        (lambda m, log: ckv.train(log, visits="no"), TypeError, "visits must be True or False"),
        (lambda m, log: ckv.train([("a", "b")]), TypeError, "events must be a path, or a pandas"),
        (lambda m, log: ckv.train(pl.scan_csv(log)), TypeError, "not a LazyFrame"),
        (lambda m, log: ckv.train(pa.table({"user": ["a"], "x": ["b"]})), ValueError, "no item column among"),
        (lambda m, log: ckv.evaluate("nowhere", log), ValueError, "nowhere is not a model bundle"),
        (
            lambda m, log: m.recommend([50, 181]),
            TypeError,
            "each of history must be a string, not the int 50",
        ),
        (lambda m, log: m.recommend(log), ValueError, "the events of 40 users"),
        (lambda m, log: m.recommend([], kk=3), TypeError, "unexpected argument 'kk'"),
        (lambda m, log: m.recommend([], boosts={"a": 1}), ValueError, "tags come from a catalogue"),
    ],
)
def test_a_mistake_is_named(model, log, call, error, message):
    with pytest.raises(error, match=message):
        call(model, log)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bundle_of("hstu"),
        lambda: bundle_of("sasrec", head="history", history=50, visits=True, own_new_items=True),
        lambda: click_bundle("twin"),
    ],
    ids=["hstu", "history head", "clicks"],
)
def test_it_gives_a_servers_answers(make, tmp_path):
    make().save(tmp_path / "model")
    rng = random.Random(0)
    frame = pd.DataFrame(
        {
            "user_id": f"has {count}",
            "item_id": f"item-{rng.randrange(70)}",
            "ts": NOW - 3000 * rng.randrange(30),
        }
        for count in (3, 70)
        for _ in range(count)
    )
    frame.to_csv(tmp_path / "events.csv", index=False)
    CATALOGUE.to_csv(tmp_path / "items.csv", index=False)
    command("ingest", tmp_path / "events.csv", "--store", tmp_path / "store")
    command("catalogue", "load", tmp_path / "items.csv", "--store", tmp_path / "store", "--tag-cols", "brand")
    model = ckv.load(tmp_path / "model", items=CATALOGUE, tag_cols="brand")
    with Server(tmp_path / "model", tmp_path / "store") as server:
        client = server.client()
        for user in ("has 0", "has 3", "has 70"):
            rows = frame[frame.user_id == user]
            events = [Event(item_id=row.item_id, time=row.ts) for row in rows.itertuples()]
            for number, request in enumerate(REQUESTS):
                served = client.recommend(user, time=NOW, **request)
                history = (rows, pl.from_pandas(rows.drop(columns="user_id")), *[events] * 3)[number]
                ours = model.recommend(history, time=NOW, **request)
                assert [(item.item_id, item.tags) for item in ours] == [
                    (i.item_id, i.tags) for i in served.items
                ]
                assert {item.item_id: item.score for item in ours} == pytest.approx(scored(served), abs=1e-4)
        assert len(ours) == 8 and all(item.tags for item in ours)
        session = client.recommend(events=[Event(item_id="item-7"), Event(item_id="item-3")])
        assert [item.item_id for item in model.recommend(pd.Series(["item-7", "item-3"]))] == session.item_ids

        flags = ("--max-per-tag", "brand:=1", "--boost", "sale=400", "--boost", "sale=600", "--include-tags")
        items = command("recommend", "has 3", "--target", server.target, *flags)["items"]
        assert len(items) == 4 and all("sale" in item["tags"] and item["score"] > 900 for item in items)


@pytest.mark.parametrize("more", [{}, {"head": "history", "history": 50}], ids=["plain", "history head"])
def test_inner_products_of_the_vectors_are_the_scores(more, tmp_path):
    bundle_of("hstu", **more).save(tmp_path / "model")
    model = ckv.load(tmp_path / "model")
    rows = [
        ("a", "item-1", NOW - 99),
        ("b", "unknown", NOW),
        ("c", "item-2", NOW - 9000),
        ("c", "item-3", NOW + 5),
    ]
    frame = pd.DataFrame(rows, columns=["who", "item", "time"])
    (item_ids, items), (user_ids, users) = (
        model.item_vectors(),
        model.user_vectors(frame, time=NOW, user_col="who"),
    )
    assert user_ids == ["a", "c"] and items.dtype == users.dtype == np.float32
    for user_id, vector in zip(user_ids, users, strict=True):
        products = dict(zip(item_ids, items @ vector, strict=True))
        ours = model.recommend(frame[frame.who == user_id].assign(time=frame.time.clip(upper=NOW)), time=NOW)
        assert [item.score for item in ours] == pytest.approx([products[i.item_id] for i in ours], abs=1e-4)
    assert model.user_vectors(frame[1:2], user_col="who")[1].shape == (0, items.shape[1])


def test_help_and_ingest_import_no_torch_and_tables_need_no_pyarrow(log, tmp_path):
    script = f"""
import sys
sys.modules.update(torch=None, pyarrow=None)
import ckv, polars
from ckv.main import cli
from ckv_offline.files.event_file import read_events
from ckv_offline.files.frames import Frame
cli(["--help"], standalone_mode=False)
cli(["ingest", {str(log)!r}, "--store", {str(tmp_path)!r}], standalone_mode=False)
with read_events(Frame(polars.read_csv({str(log)!r}))) as file:
    assert file.summary.users == 40 and dir(ckv) == ["Model", "evaluate", "load", "train"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.long
def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_synthetic_log(Path("events.csv"), 40)
    frame = pd.read_csv("events.csv")
    frame[["item_id"]].drop_duplicates().assign(brand=frame.item_id.str[:7]).to_csv("items.csv", index=False)
    *local, remote = re.findall(
        r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text()
    )
    exec("".join(local), names := {})
    with Server(tmp_path / "model", tmp_path / "store") as server:
        exec(remote.replace("127.0.0.1:50051", server.target), names)
        served = server.client().recommend("user-0", 5)
    printed = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in printed[1:6]] == served.item_ids
    assert "tags=['brand:" in printed[6] and printed[7:] == [str(len(frame)), "0"]
