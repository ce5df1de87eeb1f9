"""Business rules, on every path, against a plain walk down the whole ranking."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from ckv_models.config import ModelConfig, choose_codes
from ckv_models.rules import Rules
from ckv_models.synthetic import random_bundle
from click_harness import click_bundle
from collectivekv import Event, ItemUpdate, RecommendRequest, TagFilter
from service_harness import Server, refused

ITEMS = 300
TAGS = [*(f"brand:{n}" for n in range(12)), "shelf:a", "shelf:b", "shelf:c", "sale"]


def next_item(**fields):
    config = ModelConfig(ITEMS, "sasrec", 16, 2, 2, 8, **fields)
    return replace(
        random_bundle(replace(config, codes=choose_codes(config, "default"))), rules=Rules(include_seen=True)
    )


def by_hand(whole, tags, k, max_per_tag, boosts):
    """`whole` is the reply with no rule and no end."""
    scored = [
        (i.item_id, i.score + sum(boosts.get(tag, 0) for tag in tags[i.item_id]))
        for i in whole
        if not i.unscored
    ]
    ranked = sorted(scored, key=lambda pair: -pair[1]) + [(i.item_id, None) for i in whole if i.unscored]
    kept, used = [], Counter()
    for item_id, score in ranked:
        own = tags[item_id]
        if all(
            used[tag] < most for tag in own for prefix, most in max_per_tag.items() if tag.startswith(prefix)
        ):
            kept.append((item_id, score))
            used.update(own)
    return kept[:k]


@pytest.mark.parametrize(
    ("bundle", "flags"),
    [
        (next_item, ()),
        (lambda: next_item(head="history", history=64, own_new_items=True), ()),
        (lambda: next_item(head="history", history=64), ("--search", "faiss")),
        (lambda: click_bundle("twin"), ()),
    ],
    ids=["dot product", "history head", "faiss", "clicks"],
)
def test_rules_are_exact_at_any_depth_on_every_path(bundle, flags, tmp_path):
    rng, bundle = random.Random(0), bundle()
    everything = bundle.item_ids + [f"new-{n}" for n in range(20)]
    tags = {item_id: [] for item_id in everything}
    bundle.save(tmp_path / "model")
    with Server(tmp_path / "model", tmp_path / "store", *flags) as server:
        client = server.client()
        session = [
            Event(item_id=item_id, time=n + 1)
            for n, item_id in enumerate(rng.sample(everything[:-20], 20) + everything[-9:])
        ]
        client.ingest([replace(event, user_id="ann") for event in session])
        for _ in range(8):
            changed = {
                i: rng.sample(TAGS, rng.randrange(4))
                for i in rng.sample(everything, rng.choice([3, len(everything)]))
            }
            client.update_items([ItemUpdate(i, tags=own) for i, own in changed.items()])
            tags |= changed
            filters = {
                "exclude_item_ids": rng.sample(everything, 5),
                "tags": rng.choice([None, TagFilter(none_of=["brand:0"])]),
            }
            rules = {
                "max_per_tag": {
                    p: rng.choice([1, 2, 30])
                    for p in rng.sample(["brand:", "brand:1", "shelf:", "", "x"], rng.randrange(3))
                },
                "boosts": {
                    tag: rng.choice([-3, 0.125, 2]) for tag in rng.sample([*TAGS, "unused"], rng.randrange(5))
                },
            }
            paths = [
                lambda k, **given: client.recommend("ann", k, **given).items,
                lambda k, **given: client.recommend("", k, events=session, **given).items,
                lambda k, **given: client.recommend("nobody", k, **given).items,
                lambda k, **given: (
                    client.batch_recommend([RecommendRequest("nobody"), RecommendRequest("ann", k, **given)])[
                        1
                    ].items
                ),
                lambda k, **given: client.rank("ann", everything, **given).items[:k],
                lambda k, **given: client.similar_items("item-5", k, **given),
            ]
            for ask in paths:
                k = rng.choice([1, 10, 60, 500])
                expected = by_hand(ask(500, **filters), tags, k, **rules)
                found = ask(k, **filters, **rules, include_tags=True)
                assert [(item.item_id, item.score) for item in found] == [
                    (i, pytest.approx(s or 0, abs=1e-5)) for i, s in expected
                ]
                assert [list(item.tags) for item in found] == [tags[item.item_id] for item in found]
        assert not any(item.tags for item in client.recommend("ann", 50).items)


def test_bad_rules_are_refused_before_anything_is_stored(client, user):
    for rules, cause in [
        ({"max_per_tag": {"brand:": 0}}, "at least 1"),
        ({"boosts": {"sale": float("nan")}}, "boost of 'sale'"),
        ({"boosts": {"sale": 1e30}}, "boost of 'sale'"),
        ({"boosts": {"": 1}}, "tag is empty"),
        ({"boosts": dict.fromkeys(map(str, range(65)), 1)}, "65 rules"),
    ]:
        refused(
            "INVALID_ARGUMENT", client.recommend, user, events=[Event(item_id="item-1")], match=cause, **rules
        )
    assert client.recommend(user).source == "popular"
