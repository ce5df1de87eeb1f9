"""From the commands to the server, on a synthetic shop: event types, new items and a refresh."""

import json

import duckdb
import numpy as np
import pytest
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.bundle import Bundle
from click_harness import write_rows
from collectivekv import Event, ItemUpdate, TagFilter
from offline_logs import START
from service_harness import ADMIN, Server, ckv, refused, scored

SHELVES, DAY = ("tea", "soap", "yarn", "seeds", "nails", "ink"), 86_400
SMALL = ("--width", 24, "--window", 16, "--threads", 1)
QUICK = "learning_rate = 0.02\ndistill_learning_rate = 0.005\npatience = 20\n"  # An epoch has few steps.
CUT, LATER = START + 30 * DAY, START + 45 * DAY


def listing(shelf, number):
    """A third have only a title, a third only a tag, and a third only a vector."""
    vector = [float(shelf == each) + 0.01 * number for each in SHELVES]
    fields = ({"title": f"Fine {shelf}, no. {number}"}, {"tags": [f"shelf:{shelf}"]}, {"vector": vector})
    return {"item_id": f"{shelf}-{number}", **fields[number % 3]}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Users view one shelf, and cart and buy from another. Items 12 and 13 sell only after the cut."""
    folder, rng, rows = tmp_path_factory.mktemp("shop"), np.random.default_rng(0), []
    for user in range(420):
        shelf, day = SHELVES[user % 6], rng.uniform(0, 57)
        numbers = rng.permutation(12)[:5] if day < 30 else [*rng.permutation(12)[:3], 12 + user // 6 % 2]
        other = rng.choice([each for each in SHELVES if each != shelf])
        viewed = [f"{other}-{number}" for number in rng.permutation(12)[:6]]
        events = [(f"{shelf}-{n}", "Buy" if at else "cart") for at, n in enumerate(numbers)]
        for item in viewed:
            events.insert(rng.integers(len(events)), (item, "view"))
        rows += [(f"u{user}", i, int(START + day * DAY) + 60 * n, kind) for n, (i, kind) in enumerate(events)]
    write_rows(folder / "log.csv", rows, "user,item,time,event_type")
    items = [listing(shelf, number) for shelf in SHELVES for number in range(15)]
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    (folder / "c.toml").write_text(QUICK)
    quick = "--config", folder / "c.toml"
    flags = *quick, "--items", folder / "items.jsonl", "--target-types", "buy", "--until", CUT, "--epochs", 12
    ckv("train", folder / "log.csv", *SMALL, *flags, "--out", folder / "first")
    ckv(
        "train",
        folder / "log.csv",
        *quick,
        "--refresh",
        folder / "first",
        "--until",
        LATER,
        "--out",
        folder / "fresh",
    )
    return folder


def complaint(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    assert result.exit_code in (1, 2)
    return result.output + str(result.exception)


def test_types_are_inputs_that_help_and_cost_no_bytes(shop, tmp_path):
    (tmp_path / "c.toml").write_text(QUICK + 'type_inputs = false\ntarget_types = ["buy"]')
    flags = "--config", tmp_path / "c.toml", "--until", CUT, "--epochs", 12
    plain = ckv("train", shop / "log.csv", *SMALL, *flags, "--out", tmp_path / "plain")
    typed = ckv("inspect", shop / "first")
    assert (typed["model"]["types"], plain["model"].get("types")) == (["buy", "cart"], None)
    assert typed["resident_bytes_per_user"] == plain["resident_bytes_per_user"]
    found = ckv("evaluate", shop / "first", shop / "log.csv", "--incumbent", tmp_path / "plain")
    [(purchases,)] = duckdb.sql(
        f"SELECT count(*) FROM '{shop}/log.csv' WHERE event_type = 'Buy' AND time > {CUT}"
    ).fetchall()
    assert (found["target_types"], found["cases"]) == (["buy"], purchases)
    assert found["comparison"]["verdict"] == found["counting"]["verdict"] == "better"


def test_what_cannot_be_trained_is_refused_by_name(shop, tmp_path):
    train = "train", shop / "log.csv", "--out", tmp_path / "out"
    assert "the commonest are view, buy, cart" in complaint(*train, "--target-types", "purchase")
    (tmp_path / "other.csv").write_text("item_id,title\n1,Tea\n")
    assert "the file's like '1'" in complaint(*train, "--items", tmp_path / "other.csv")
    assert "keeps the bundle's rule" in complaint(*train, "--refresh", shop / "first", "--event-types", "buy")
    assert "not both" in complaint(*train, "--refresh", shop / "first", "--warm-start", shop / "first")
    assert "needs --refresh" in complaint(*train, "--retrain-days", 3)
    (tmp_path / "short.csv").write_text('item_id,vector\nnew,"[1, 2]"\n')
    assert "'new' has 2 numbers" in complaint(
        "evaluate", shop / "first", shop / "log.csv", "--items", tmp_path / "short.csv"
    )


def test_a_new_item_is_in_the_next_reply_of_every_server_near_its_own_kind(shop, tmp_path):
    ckv("ingest", shop / "log.csv", "--store", tmp_path)
    with Server(shop / "first", tmp_path) as one, Server(shop / "first", tmp_path) as other:
        writer, client = one.client(), other.client()
        bought = [
            Event(item_id=f"tea-{n}", event_type=kind) for n, kind in ((1, "cart"), (2, "buy"), (3, "buy"))
        ]
        before = scored(client.recommend("tea drinker", 100, events=bought))
        assert [item.unscored for item in client.rank("tea drinker", ["tea-14", "tea-4"]).items] == [
            False,
            True,
        ]
        rebuilds = other.metric("ckv_cache_misses_total")
        for number in (12, 13, 14):
            new = [f"{shelf}-{number}" for shelf in SHELVES]
            writer.update_items([ItemUpdate(**listing(shelf, number)) for shelf in SHELVES])
            ranked = client.rank("tea drinker", new)
            assert ranked.item_ids[0] == new[0] and [item.unscored for item in ranked.items] == [False] * 6
            assert all(item.item_id.startswith("tea") for item in client.similar_items(new[0], 3))
            assert new[0] in [item.item_id for item in client.similar_items("tea-4", 20)]
        after = client.recommend("tea drinker", 100)
        assert {item: score for item, score in scored(after).items() if item in before} == pytest.approx(
            before, abs=1e-4
        )
        assert {"tea-12", "tea-13", "tea-14"} <= set(after.item_ids[:20])
        assert all(item.startswith("tea") for item in after.item_ids[:8])
        assert other.metric("ckv_cache_misses_total") == rebuilds
        assert "tea-12" not in client.recommend("tea drinker", 100, events=[Event(item_id="tea-12")]).item_ids
        assert client.recommend("nobody", 5, tags=TagFilter(all_of=["shelf:tea"])).item_ids == ["tea-13"]
        refused(
            "INVALID_ARGUMENT", writer.update_items, [ItemUpdate("odd", vector=[1, 2])], match="'odd' has 2"
        )

        ckv(
            "top-k",
            shop / "first",
            shop / "log.csv",
            "--items",
            shop / "items.jsonl",
            "--k",
            30,
            "--out",
            tmp_path / "top.parquet",
        )
        top = dict(
            duckdb.sql(f"SELECT item_id, score FROM '{tmp_path}/top.parquet' WHERE user_id = 'u0'").fetchall()
        )
        assert scored(client.recommend("u0", 30)) == pytest.approx(top, abs=1e-3) and "tea-14" in top


def test_a_refresh_learns_new_items_and_a_swap_to_it_keeps_every_code(shop, tmp_path):
    first, fresh = (Bundle.load(shop / name) for name in ("first", "fresh"))
    assert first.encoder_version == fresh.encoder_version and first.version != fresh.version
    assert sorted(fresh.item_ids[72:]) == sorted(f"{shelf}-{n}" for shelf in SHELVES for n in (12, 13))
    found = ckv("evaluate", shop / "fresh", shop / "log.csv", "--incumbent", shop / "first")
    assert found["comparison"]["verdict"] == "better" and found["unknown_targets"] == 0
    with Server(shop / "first", tmp_path, "--admin-token", ADMIN) as server:
        client = server.client(token=ADMIN)
        events = [Event(item_id=f"ink-{n}", event_type="buy" if n else "cart") for n in (0, 1, 12, 2)]
        assert "ink-13" not in client.recommend("u", 100, events=events).item_ids
        misses = server.metric("ckv_cache_misses_total")
        client.load_model("fresh")
        reply = client.recommend("u", 100)
        assert "ink-13" in reply.item_ids[:10] and "ink-12" not in reply.item_ids
        assert server.metric("ckv_cache_misses_total") == misses
        assert scored(client.recommend(k=100, events=events)) == pytest.approx(scored(reply), abs=1e-4)
        replayed = ckv("replay", shop / "fresh", shop / "log.csv", "--target", server.target)
        assert replayed["served"] == pytest.approx(replayed["offline"], abs=2e-3)


def test_a_refresh_can_be_refreshed_retrained_explained_and_exported(shop, tmp_path):
    log, fresh = shop / "log.csv", ckv("inspect", shop / "fresh")
    again = "train", log, "--refresh", shop / "fresh", "--epochs", 1, "--retrain-days"
    assert ckv(*again, 1e6, "--out", tmp_path / "a")["encoder_version"] == fresh["encoder_version"]
    retrained = ckv(*again, 28, "--items", shop / "items.jsonl", "--out", tmp_path / "b")
    assert retrained["encoder_version"] != fresh["encoder_version"]
    assert (retrained["model"]["items"], retrained["model"].get("outputs")) == (84, None)
    assert retrained["scores_new_items"] and retrained["training"]["target_types"] == ["buy"]
    ckv("top-k", shop / "fresh", log, "--k", 84, "--include-seen", "--out", tmp_path / "top.parquet")
    [(score,)] = duckdb.sql(
        f"SELECT score FROM '{tmp_path}/top.parquet' WHERE user_id = 'u0' AND item_id = 'tea-13'"
    ).fetchall()
    explained = ckv("explain", shop / "fresh", log, "--user", "u0", "--item", "tea-13")
    assert explained["score"] == pytest.approx(score, abs=1e-4)
    assert ckv("onboarding", shop / "fresh", log, "--k", 2, "--simulate")["simulation"]["comparisons"]
    ckv("export", shop / "fresh", "--format", "vllm", "--out", tmp_path / "vllm")
    assert len(json.loads((tmp_path / "vllm/items.json").read_text())) == 72
    studied = ckv("study", shop / "fresh", log, "--only", "quick", "--gate", "--out", tmp_path / "study")
    assert studied["studies"]["pool-health"]["passed"]
