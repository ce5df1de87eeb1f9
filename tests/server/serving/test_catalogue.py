"""The catalogue, and every filter on every path."""

import random

import duckdb
import numpy as np
import pytest
import torch

from ckv_models.errors import InputError
from ckv_offline.files.catalogue import read_catalogue
from ckv_store.events import ItemUpdate as Row
from collectivekv import ClientError, Item, ItemUpdate, RecommendRequest, TagFilter
from service_harness import ADMIN, ITEMS, Server, best, ckv, events_of, eventually, model_scores, refused

TAGS = ["a", "b", "c", "d"]
IDS = [f"item-{item}" for item in range(ITEMS)]
UNKNOWN = [f"new-{n}" for n in range(10)]
UNNAMED = {"item": None, "tags": None, "hidden": None}


def passes(item_id, listing, exclude_item_ids, allow, tags):
    own, hidden = set(listing["tags"]), listing["hidden"]
    tags = tags or TagFilter()
    tagged = (
        (not tags.any_of or own & set(tags.any_of))
        and own >= set(tags.all_of)
        and not own & set(tags.none_of)
    )
    return tagged and not hidden and item_id not in exclude_item_ids and (allow is None or item_id in allow)


def test_every_filter_holds_on_every_path_and_replies_are_full(client, bundle, user):
    rng, history, everything = random.Random(0), list(range(0, 120, 2)), IDS + UNKNOWN
    client.ingest(events_of(history, user))
    scores, vectors = model_scores(bundle.model, history), bundle.model.item_vectors
    cosines = torch.cosine_similarity(vectors, vectors[5:6])
    listings = {item_id: {"tags": [], "hidden": False} for item_id in everything}
    for _ in range(40):
        updates = []
        for item_id in rng.choices(everything, k=rng.choice([1, 150])):
            change = rng.choice(
                [{"tags": rng.sample(TAGS, rng.randrange(4))}, {"hidden": rng.random() < 0.3}]
            )
            listings[item_id] |= change
            updates.append(ItemUpdate(item_id, **change))
        client.update_items(updates)
        lists = {name: rng.sample([*TAGS, "unused"], rng.choice([0, 0, 1, 2])) for name in vars(TagFilter())}
        filters = {
            "exclude_item_ids": rng.sample(everything, rng.choice([0, 5, 180])),
            "allow": rng.choice([None, None, rng.sample(everything, rng.choice([0, 30, 150]))]),
            "tags": rng.choice([None, TagFilter(**lists)]),
        }
        k = rng.choice([1, 10, 500])
        passing = {n for n, item_id in enumerate(IDS) if passes(item_id, listings[item_id], **filters)}
        expected = best(scores, k, passing - set(history))
        assert client.recommend(user, k, **filters).item_ids == expected
        assert client.recommend("", k, events=events_of(history), **filters).item_ids == expected
        request = RecommendRequest(user, k, **filters)
        assert client.batch_recommend([request])[0].item_ids == expected
        assert [reply.item_ids for reply in client.stream_recommend([request])] == [expected]
        assert client.recommend("nobody", k, **filters).item_ids == best(bundle.popularity, k, passing)
        similar = client.similar_items("item-5", k, **filters)
        assert [item.item_id for item in similar] == best(cosines, k, passing - {5})
        unknown = [item_id for item_id in UNKNOWN if passes(item_id, listings[item_id], **filters)]
        for who, order in ((user, scores), ("nobody", bundle.popularity)):
            assert client.rank(who, everything, **filters).item_ids == best(order, ITEMS, passing) + unknown


def test_a_bad_update_changes_nothing(client):
    for bad in (ItemUpdate(""), ItemUpdate("x", tags=[""]), ItemUpdate("x", tags=map(str, range(65)))):
        refused("INVALID_ARGUMENT", client.update_items, [ItemUpdate("untouched", hidden=True), bad])
    assert client.get_items(["untouched"]) == [Item("untouched", [], False, False)]


def test_titles_and_vectors_are_kept_replaced_and_removed(client):
    def described():
        [item] = client.get_items(["described"])
        return item.title, item.vector

    client.update_items([ItemUpdate("described", title="é", vector=np.array([0.5, -2]))])
    client.update_items([ItemUpdate("described", hidden=True)])
    bad = [{"vector": v} for v in ([1, np.nan], [1e39, 0], [0] * 4097)] + [{"title": "é" * 1025}]
    for fields in bad:
        with pytest.raises(ClientError, match=r"INVALID_ARGUMENT: .* item 'bad'"):
            client.update_items([ItemUpdate("described", title="lost"), ItemUpdate("bad", **fields)])
    assert described() == ("é", [0.5, -2])
    client.update_items([ItemUpdate("described", vector=[])])
    assert described() == ("é", [])
    client.update_items([ItemUpdate("described", title="", vector=(1, 2))])
    assert described() == ("", [1, 2])


def test_a_file_of_the_largest_items_loads_through_a_server(bundle_path, tmp_path):
    tags = "list_transform(range(64), lambda t: lpad(t::VARCHAR, 256, 'x')) AS tags"
    rows = f"SELECT range AS id, {tags}, repeat('t', 2048) AS title, range(4096) AS vector FROM range(200)"
    duckdb.sql(rows).write_parquet(str(file := tmp_path / "items.parquet"))
    with Server(bundle_path, tmp_path / "store") as server:
        loaded = ckv("catalogue", "load", file, "--target", server.target)
        [item] = ckv("catalogue", "get", "199", "--target", server.target)["items"]
    assert loaded == {"items": 200, "tags": 64, "hidden": 0, "titles": 200, "vectors": 200}
    assert (item["title"], item["vector"]) == ("t" * 2048, list(range(4096)))


def test_the_commands_load_hide_and_outlast_a_crash(bundle_path, tmp_path):
    file, store = tmp_path / "items.csv", tmp_path / "store"
    file.write_text("item_id,tags\n" + "".join(f"item-{n},all|{n % 2}\n" for n in range(450)))
    with Server(bundle_path, store, "--admin-token", ADMIN) as server:
        reach = ("--target", server.target, "--token", ADMIN)
        assert ckv("catalogue", "load", file, *reach) == {"items": 450, "tags": 3, "hidden": 0}
        ckv("catalogue", "hide", "item-1", "item-3", *reach)
        assert ckv("catalogue", "unhide", "item-3", *reach)["items"] == [
            {"item_id": "item-3", "tags": ["all", "1"], "hidden": False, "known": True}
        ]
        server.kill()
    with Server(bundle_path, store) as server:
        client, odd = server.client(), TagFilter(all_of=["1"])
        assert client.recommend(k=2, tags=odd).item_ids == ["item-3", "item-5"]
        file.write_text("item_id,hidden\nitem-3,yes\n")
        ckv("catalogue", "load", file, "--store", store)
        eventually(lambda: client.recommend(k=2, tags=odd).item_ids == ["item-5", "item-7"])


@pytest.mark.parametrize(
    "text",
    [
        "item_id,tags,hidden\n007,a|b,true\n7,,false\n",
        "\ufeffMovie ID;Title;Genres;Hidden\r\n007;x;a | b;YES\r\n\r\n7;y;;no\r\n",
        "Our items\n\nsku\tcategory\tis_hidden\n007\ta\t1\n7\t\t0\n007\tb\t\n",
        '{"id": "007", "tags": ["a", "b"], "hidden": true}\n{"id": "7", "tags": [], "hidden": false}\n',
        None,
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, text):
    file = tmp_path / "items"
    if text:
        file.write_bytes(text.encode())
    else:
        rows = "FROM (VALUES ('007', ['a', 'b'], true), ('7', NULL, false)) t(item_id, tags, hidden)"
        duckdb.sql(rows).write_parquet(str(file))
    expected = [Row("007", ("a", "b"), True), Row("7", (), False)]
    assert read_catalogue(file, UNNAMED | {"title": "none"}, "|") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item_id,price\na,b\n", "--tags-col"),
        ("name,tags\na,b\n", "--item-col"),
        ("item_id,hidden\na,maybe\n", "true or false"),
        ("item_id,hidden\na,true\na,false\n", "on one row and not"),
        ("item_id,tags\na,x\n,y\n", "no item id"),
        (f"item_id,tags\na,{'x' * 257}\n", "256 bytes"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "items.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_catalogue(tmp_path / "items.csv", UNNAMED, "|")
