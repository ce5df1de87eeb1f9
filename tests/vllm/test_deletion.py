"""Deleting a user, and sharing a store with our server."""

import sys
import time
from unittest import mock

import pytest

from ckv_loadtest.local_server import LocalServer
from ckv_store.events import Event as StoredEvent
from collectivekv import Client, Event
from vllm_harness import asking, engine_logprobs, gap, history, loaded


@pytest.fixture
def vllm(site):
    return site.serve()


def test_our_server_shares_the_store_and_its_delete_user_reaches_the_connector(vllm, main_python):
    items = history(20, 100)
    with mock.patch.object(sys, "executable", main_python):
        server = LocalServer(vllm.directory / "default-bundle", vllm.location, "--device", "cpu")
    with server, Client(server.target) as client:
        for user in "in both", "only in vllm":
            vllm.ask(user, items)
        client.ingest([Event(user_id="in both", item_id=f"item-{item}") for item in items])
        served = client.recommend("in both", k=10, include_seen=True)
        while not server.metric("ckv_saved_codes_total", result="saved"):
            time.sleep(0.1)
        vllm.forget()
        reply = vllm.ask("in both", items)
        best = list(reply.outputs[0].logprobs[0])[:10]
        assert loaded(reply) and [item.item_id for item in served.items] == [f"item-{item}" for item in best]

        for user in "in both", "only in vllm":
            assert vllm.raw(user)
            client.delete_user(user)
            assert vllm.raw(user) is None


@pytest.mark.parametrize("has_events", [False, True])
def test_a_retry_after_a_deletion_reads_and_writes_nothing(vllm, has_events):
    user, items, before = f"retried {has_events}", history(21, 100), time.time()
    if has_events:
        vllm.store.append([StoredEvent(user, "item-1")])
    vllm.ask(user, items, oldest_event_time=before)
    assert vllm.ask(user, items).num_cached_tokens == 99
    vllm.store.delete_user(user)
    for params in {}, {"oldest_event_time": before}:
        reply = vllm.ask(user, items, **params)  # vLLM's own blocks still hold this history.
        assert reply.num_cached_tokens == 0 and vllm.raw(user) is None
        assert gap(reply, engine_logprobs(items)) < 1e-3


@pytest.mark.parametrize("steps", range(3))
def test_a_request_in_flight_writes_nothing_back(vllm, steps):
    user, items, engine = f"in flight {steps}", history(22, 190), vllm.llm.llm_engine
    vllm.ask(user, items[:60])
    engine.add_request(user, {"prompt_token_ids": items}, asking(user, oldest_event_time=time.time()))
    for _ in range(steps):
        engine.step()
    assert vllm.saved(user, items).end == 60
    vllm.store.delete_user(user)
    while engine.has_unfinished_requests():
        engine.step()
    assert vllm.raw(user) is None


def test_a_history_that_begins_after_the_deletion_is_saved(vllm):
    items = history(23, 61)
    vllm.store.delete_user("came back")
    time.sleep(0.001)
    began = time.time()
    vllm.ask("came back", items[:60], oldest_event_time=began)
    vllm.forget()
    assert vllm.ask("came back", items, oldest_event_time=began).num_cached_tokens == 60
