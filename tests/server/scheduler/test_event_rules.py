"""What a real server makes of events with odd times and types."""

import time
from dataclasses import replace

import pytest

from ckv_models.rules import Rules
from collectivekv import Event
from service_harness import Server, events_of, scored, small_bundle


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buying")
    replace(small_bundle(), rules=Rules(event_types=("buy",))).save(folder / "bundle")
    with Server(folder / "bundle", folder / "store") as running:
        yield running


@pytest.mark.parametrize("named", [True, False], ids=["stored", "anonymous"])
@pytest.mark.parametrize("length", [3, 60], ids=["in-a-step", "rebuilt"])
def test_a_fast_clock_does_not_reorder_a_call(client, user, named, length):
    ahead = events_of(range(length), first_time=time.time() + 600)
    reply = client.recommend(user if named else "", events=[ahead[-1], *ahead[:-1]])
    in_order = client.recommend("", events=events_of(range(length)))
    assert scored(reply) == pytest.approx(scored(in_order), abs=1e-5)


def test_events_that_the_model_ignores_are_counted(server, client, user):
    def counts():
        uses = ("counted", "ignored_type", "unknown_item")
        sessions = [server.metric("ckv_session_events_total", status=use) for use in uses]
        return [server.metric("ckv_ignored_type_events_total"), *sessions]

    def gains():
        return [now - then for now, then in zip(counts(), before, strict=True)]

    before = counts()
    purchases = [Event(item_id="item-1", event_type="purchase", event_id=str(n)) for n in range(3)]
    for _ in range(2):  # Duplicates do not count again.
        assert client.recommend(user, events=purchases).source == "popular"
    client.recommend(user, events=[Event(item_id="item-1", event_type="BUY")])
    assert gains() == [3, 0, 0, 0]
    client.recommend("", events=[*purchases, *events_of([*range(40), "new", "newer"])])
    assert gains() == [3, 40, 3, 2]
