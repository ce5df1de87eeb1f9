"""A returning user's answer from stored codes, whatever vLLM's scheduler does."""

from unittest import mock

import numpy as np
import pytest

from ckv_store.events import StoreError
from ckv_vllm.exported import history_limit
from ckv_vllm.saved import Span
from vllm_harness import (
    BLOCK,
    ITEMS,
    WINDOW,
    asking,
    bundle_of,
    engine_codes,
    engine_logprobs,
    gap,
    history,
    loaded,
    logprobs,
)

TOLERANCE = 1e-3


@pytest.fixture
def vllm(site):
    return site.serve()


def assert_saved_as_our_engine_would(vllm, user, items):
    span = vllm.saved(user, items)
    assert span.end == len(items)
    held = min(len(span.codes), WINDOW)
    assert held == min(len(items), WINDOW)
    assert (span.codes[-held:] == engine_codes(items)[-held:]).mean() >= 0.99


@pytest.mark.parametrize("events", [1, 2, BLOCK, WINDOW - 1, WINDOW, WINDOW + BLOCK, 150])
@pytest.mark.parametrize("new", [0, 1, 70])
def test_a_returning_user_skips_prefill_and_matches_our_engine_on_the_same_codes(vllm, events, new):
    user, items = f"returning {events} {new}", history(events, events + new)
    assert loaded(vllm.ask(user, items[:events])) == 0
    vllm.forget()
    reply = vllm.ask(user, items)
    assert reply.num_cached_tokens == min(events, len(items) - 1)
    assert min(reply.num_cached_tokens, WINDOW - 1) <= loaded(reply) < WINDOW + BLOCK
    assert gap(reply, engine_logprobs(items, vllm.saved(user, items).codes[:-1])) < TOLERANCE
    assert_saved_as_our_engine_would(vllm, user, items)


def test_zeroed_codes_fail_that_comparison(vllm):
    items = history(1, 101)
    vllm.ask("zeroed", items[:-1])
    start, codes = vllm.saved("zeroed", items)
    vllm.plant("zeroed", items[:-1], Span(start, np.zeros_like(codes)))
    vllm.forget()
    reply = vllm.ask("zeroed", items)
    assert gap(reply, engine_logprobs(items, codes)) > 10 * TOLERANCE
    assert gap(reply, engine_logprobs(items, np.zeros_like(codes))) < TOLERANCE


def test_the_codes_saved_are_those_attended_to_even_from_another_requests_blocks(vllm):
    """No encoder would choose these codes, so any that were computed or encoded again would differ."""
    items = history(2, 110)
    vllm.ask("planted", items[:100])
    start, codes = vllm.saved("planted", items)
    codes = np.random.default_rng(0).permutation(codes)
    vllm.plant("planted", items[:100], Span(start, codes))
    vllm.forget()
    first, second = vllm.ask("planted", items[:103]), vllm.ask("neighbour", items)
    assert (first.num_cached_tokens, second.num_cached_tokens, loaded(second)) == (100, 96, 0)
    for user, reply, shared in ("planted", first, 100), ("neighbour", second, 96):
        span = vllm.saved(user, items)
        assert (span.codes[: shared - span.start] == codes[span.start - start : shared - start]).all()
        assert gap(reply, engine_logprobs(reply.prompt_token_ids, span.codes[:-1])) < TOLERANCE


def test_the_store_adds_to_what_the_prefix_cache_has(vllm):
    items = history(3, 91)
    vllm.ask("both", items[:90])
    reply = vllm.ask("both", items)
    assert (reply.num_cached_tokens, loaded(reply)) == (90, 10)
    assert gap(reply, engine_logprobs(items)) < TOLERANCE


def test_blocks_filled_from_the_store_are_whole_for_the_prefix_cache(vllm):
    """The longer prompt attends from event 79, and the shorter from 73, in the same block."""
    items = history(4, 119)
    vllm.ask("filler", items[:118])
    vllm.forget()
    vllm.ask("filler", items)
    reply = vllm.ask(None, items[:113])
    assert reply.num_cached_tokens == 112 and gap(reply, engine_logprobs(items[:113])) < TOLERANCE


EDITS = {
    "first event, far outside the window": lambda items: [(items[0] + 1) % ITEMS, *items[1:]],
    "last saved event": lambda items: [*items[:119], (items[119] + 1) % ITEMS, *items[120:]],
    "two swapped": lambda items: [*items[:110], items[111], items[110], *items[112:]],
    "one removed": lambda items: items[:100] + items[101:],
    "one inserted": lambda items: [*items[:100], 7, *items[100:]],
    "oldest trimmed": lambda items: items[1:],
    "newest undone": lambda items: items[:115],
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_history_is_never_served_from_old_codes(vllm, edit):
    items = history(5, 125)
    vllm.ask(edit, items[:120])
    vllm.forget()
    edited = EDITS[edit](items)
    reply = vllm.ask(edit, edited)
    assert reply.num_cached_tokens == loaded(reply) == 0
    assert gap(reply, engine_logprobs(edited)) < TOLERANCE
    assert_saved_as_our_engine_would(vllm, edit, edited)


def test_codes_stay_with_their_user_and_their_salt(vllm):
    items = history(6, 60)
    vllm.ask("tenant", items)
    vllm.forget()
    assert loaded(vllm.ask("stranger", items)) == 0
    prompt = {"prompt_token_ids": items, "cache_salt": "another"}
    assert vllm.llm.generate([prompt], asking("tenant"), use_tqdm=False)[0].num_cached_tokens == 0


def test_mixed_batches_with_chunks_and_preemption(vllm):
    rng, scheduler = np.random.default_rng(7), vllm.llm.llm_engine.engine_core.engine_core.scheduler
    users = {f"mixed {n}": history(100 + n % 8, int(rng.integers(1, 120))) for n in range(12)}
    loads = 0
    with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt:
        for _ in range(3):
            named = [user if rng.random() < 0.8 else None for user in users]
            params = [asking(user, tokens=int(rng.choice([1, 20, 20]))) for user in named]
            replies = vllm.ask_all(users.values(), params)
            for user, items, reply in zip(named, users.values(), replies, strict=True):
                assert gap(reply, engine_logprobs(items)) < TOLERANCE
                last = engine_logprobs(items + list(reply.outputs[0].token_ids[:-1]))
                assert (logprobs(reply, -1) - last).abs().max() < TOLERANCE
                if user:
                    loads += bool(loaded(reply))
                    assert_saved_as_our_engine_would(vllm, user, items)
                items += rng.integers(ITEMS, size=rng.choice([0, 1, 30])).tolist()
    assert preempt.call_count >= 3 and loads >= 10


@pytest.mark.parametrize("events", [BLOCK, WINDOW, 500])
def test_stored_bytes_are_at_most_a_hundredth_of_the_blocks_they_fill(vllm, events):
    """The blocks are counted in fp16, though this engine's are float32."""
    user, items = f"bytes {events}", history(8, events + 1)
    vllm.ask(user, items[:-1])
    stored = len(vllm.raw(user))
    vllm.forget()
    [group] = vllm.llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
    slot_bytes = group.kv_cache_spec.page_size_bytes * len(group.layer_names) // BLOCK // 2
    assert slot_bytes == bundle_of("default").config.full_kv_bytes_per_event
    assert stored <= 0.01 * loaded(vllm.ask(user, items)) * slot_bytes


def test_a_history_is_served_up_to_the_limit_and_refused_beyond_it(vllm):
    limit = history_limit(bundle_of("default").config)
    items = history(9, limit + 1)
    codes = engine_codes(items[: limit - 1])
    vllm.plant("long", items[: limit - 1], Span(limit - 1 - len(codes), codes))
    reply = vllm.ask("long", items[:limit])
    assert loaded(reply) and gap(reply, engine_logprobs(items[:limit])) < TOLERANCE
    with pytest.raises(Exception, match="maximum model length"):
        vllm.ask("long", items)


@pytest.mark.parametrize(
    "params", [{"user": 7}, {"user": "\ud800"}, {"user": "u", "oldest_event_time": 1e13}]
)
def test_a_bad_request_is_served_and_told_why_nothing_was_saved(vllm, params):
    items = history(10, 30)
    reply = vllm.ask(items=items, **params)
    assert reply.kv_transfer_params.keys() == {"error"}
    assert gap(reply, engine_logprobs(items)) < TOLERANCE


@pytest.mark.parametrize("method", ["load_prompt_codes", "save_prompt_codes"])
def test_a_failing_store_costs_only_time(vllm, method, monkeypatch):
    items, failure = history(11, 60), mock.Mock(side_effect=StoreError("the store's disk is full"))
    vllm.ask(method, items[:50])
    monkeypatch.setattr("ckv_vllm.saved._REST_SECONDS", 0)
    monkeypatch.setattr(type(vllm.store), method, failure)
    assert gap(vllm.ask(method, items), engine_logprobs(items)) < TOLERANCE
    assert failure.called
