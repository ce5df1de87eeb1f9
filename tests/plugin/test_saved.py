"""What the connector accepts from the store and from a request."""

import time
from contextlib import closing
from unittest import mock

import numpy as np
import pytest

from ckv_models.errors import InputError
from ckv_store.base import open_store
from ckv_store.events import Event, PromptCodes, SavedCodes, StoreError
from ckv_vllm.saved import Owner, PromptCache, Span, Withheld

OWNER, TOKENS = Owner("u", None), list(range(9))
SPAN = Span(4, np.arange(20, dtype=np.uint8).reshape(5, 4))


@pytest.fixture
def store(tmp_path):
    with closing(open_store(tmp_path)) as store:
        yield store


@pytest.fixture
def cache(tmp_path):
    with closing(PromptCache({"store": str(tmp_path)}, "m")) as cache:
        cache.save([(OWNER, OWNER.fingerprint(TOKENS), SPAN)])
        yield cache


def test_the_store_may_be_named_in_the_environment(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CKV_STORE", str(tmp_path))
    with closing(PromptCache({}, "m")) as same:
        assert same.load(OWNER, TOKENS).start == SPAN.start


def test_damaged_or_misplaced_codes_are_a_miss(cache, store):
    assert (cache.load(OWNER, [*TOKENS, 3]).codes == SPAN.codes).all()
    data = store.load_prompt_codes("u", "vllm/2/m")
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    cut = [data[:length] for length in range(len(data))]
    for user, damaged in [("v", data), *(("u", damaged) for damaged in flipped + cut)]:
        store.save_prompt_codes([PromptCodes(user, None, "vllm/2/m", damaged)], 1 << 20)
        assert cache.load(Owner(user, None), TOKENS) is None


@pytest.mark.parametrize(
    ("place", "model", "read"), [(".", "m", True), ("other", "m", False), (".", "n", False)]
)
def test_codes_copied_to_another_store_or_model_are_a_miss(cache, store, tmp_path, place, model, read):
    copied = PromptCodes("u", None, f"vllm/2/{model}", store.load_prompt_codes("u", "vllm/2/m"))
    with closing(open_store(tmp_path / place)) as target:
        target.save_prompt_codes([copied], 1 << 20)
    with closing(PromptCache({"store": str(tmp_path / place)}, model)) as other:
        assert bool(other.load(OWNER, TOKENS)) == read


def test_codes_that_outlive_a_deletion_are_not_read(cache, store, monkeypatch):
    """As after a crash between the tombstone and the removal of the codes."""
    erased = time.time_ns() // 1000
    monkeypatch.setattr(type(store), "erased_until", lambda *_: erased)
    assert cache.load(Owner("u", erased + 1), TOKENS) is None
    for since in None, erased:
        with pytest.raises(Withheld):
            cache.load(Owner("u", since), TOKENS)


def test_the_servers_codes_are_neither_replaced_nor_evicted(cache, store, tmp_path):
    store.append([Event("u", "item")])
    store.save_codes([SavedCodes("u", 1, "server", b"the server's")], 1 << 20)
    assert cache.load(OWNER, TOKENS)
    with closing(PromptCache({"store": str(tmp_path), "saved_codes_bytes": 1}, "m")) as tiny:
        tiny.save([(OWNER, OWNER.fingerprint(TOKENS), SPAN)])
    assert cache.load(OWNER, TOKENS) is None
    assert store.load_codes(["u"], "server") == [b"the server's"]


def test_a_failed_store_is_left_alone_for_a_while(cache, store, monkeypatch):
    monkeypatch.setattr("ckv_vllm.saved._REST_SECONDS", 3600)
    monkeypatch.setattr(type(store), "erased_until", failure := mock.Mock(side_effect=StoreError("down")))
    for _ in range(2):
        with pytest.raises(Withheld):
            cache.load(OWNER, TOKENS)
    assert failure.call_count == 1


@pytest.mark.parametrize(
    "params",
    [
        "u",
        {"userid": "u"},
        *({"user_id": user_id} for user_id in (None, "", 7, "é" * 129)),
        *({"user_id": "u", "oldest_event_time": since} for since in ("1", True, -1, 101, float("nan"))),
    ],
)
def test_bad_parameters_are_named(params):
    with pytest.raises(InputError, match=r"user_id|oldest_event_time"):
        Owner.from_params(params, None, now=100)


@pytest.mark.parametrize(
    "settings", [{}, {"store": 1}, {"store": "s", "size": 1}, {"store": "s", "saved_codes_bytes": "1GB"}]
)
def test_bad_settings_are_named(settings, monkeypatch):
    monkeypatch.delenv("CKV_STORE", raising=False)
    with pytest.raises(InputError, match=r"store|size|saved_codes_bytes"):
        PromptCache(settings, "m")
