"""A user's codes in the store, tied by their tag to the prompt that they encode. It does not need vLLM.

An entry is used only for the same bundle, dtype, user and `cache_salt`. A prompt has no times, so a retry of
a deleted history looks like a new one: hence `oldest_event_time`.
"""

import hashlib
import json
import logging
import os
import struct
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckv_models.errors import InputError
from ckv_store.base import open_store
from ckv_store.events import MAX_ID_BYTES, PromptCodes, StoreError

log = logging.getLogger("vllm.collectivekv")  # vLLM prints only its own loggers.

_FORMAT_VERSION = 2
_HEADER = struct.Struct("<IIq")  # The span's start and end, and its owner's `since`.
_NO_TIME = -1
_CAPACITY_BYTES = 4 << 30
_REST_SECONDS = 5.0  # After a failure, so that a store that hangs does not hold up every step.


class Owner(NamedTuple):
    """Whose history a prompt is."""

    user_id: str
    since: int | None  # The time of its oldest event, in Unix microseconds. None if it is unknown.
    salt: str | None = None  # vLLM's `cache_salt`, which keeps tenants' caches apart.

    @classmethod
    def from_params(cls, params: object, salt: str | None, now: float) -> "Owner | None":
        """Reads a request's `kv_transfer_params`. None for an anonymous request."""
        if not params:
            return None
        if not isinstance(params, Mapping) or params.keys() - {"user_id", "oldest_event_time"}:
            raise InputError("kv_transfer_params may hold only user_id and oldest_event_time")
        user_id, since = params.get("user_id"), params.get("oldest_event_time")
        if not isinstance(user_id, str) or not 0 < len(user_id.encode()) <= MAX_ID_BYTES:
            raise InputError(f"user_id must be a string of 1 to {MAX_ID_BYTES} bytes")
        # A future time would outlast a deletion, and let a retry bring the codes back.
        if since is not None and (type(since) not in (int, float) or not 0 <= since <= now):
            raise InputError("oldest_event_time must be a past time in Unix seconds")
        return cls(user_id, None if since is None else int(since * 1_000_000), salt)

    def fingerprint(self, tokens: Sequence[int]) -> bytes:
        """Names a whole history of this user. A code depends on events far outside its own window."""
        digest = hashlib.blake2b(json.dumps([self.user_id, self.salt]).encode(), digest_size=32)
        digest.update(np.array(tokens, np.int32).tobytes())
        return digest.digest()


class Span(NamedTuple):
    """The codes of a prompt's events from position `start`."""

    start: int
    codes: NDArray[np.uint8]  # [events, bytes for all layers]

    @property
    def end(self) -> int:
        return self.start + len(self.codes)


class Withheld(Exception):
    """The prompt predates its user's deletion, or the store cannot say that it does not."""


class PromptCache:
    """One span for each user. A failure of the store costs only time."""

    def __init__(self, settings: Mapping[str, Any], model: str) -> None:
        """`settings` is the connector's `kv_connector_extra_config`."""
        if odd := settings.keys() - {"store", "saved_codes_bytes"}:
            raise InputError(f"kv_connector_extra_config has no setting {min(odd)!r}")
        location = settings.get("store", os.environ.get("CKV_STORE"))
        self._capacity = settings.get("saved_codes_bytes", _CAPACITY_BYTES)
        if not location or not isinstance(location, str):
            raise InputError('kv_connector_extra_config needs "store": a directory or a valkey:// URL')
        if type(self._capacity) is not int or self._capacity < 1:
            raise InputError(f"saved_codes_bytes must be a whole number above 0, not {self._capacity!r}")
        self._name = f"vllm/{_FORMAT_VERSION}/{model}"
        self._store = open_store(location)
        self._resting_until = 0.0

    def load(self, owner: Owner, tokens: Sequence[int]) -> Span | None:
        """The user's codes, if they encode the start of `tokens`. Raises `Withheld`."""
        if time.monotonic() < self._resting_until:
            raise Withheld
        try:
            data = self._store.load_prompt_codes(owner.user_id, self._name)
            erased = self._store.erased_until(owner.user_id)  # Second, so that no deletion slips between.
        except StoreError as error:
            self._rest(error)
            raise Withheld from error
        if erased is not None and (owner.since is None or owner.since <= erased):
            raise Withheld
        if data is None or len(data) < _HEADER.size:
            return None
        start, end, since = _HEADER.unpack_from(data)
        # Kernels follow the indices in codes without checking them.
        body = self._store.code_tagger.check(data, self._name, owner.fingerprint(tokens[:end]).hex())
        if body is None or (erased is not None and since <= erased):
            return None
        return Span(start, np.frombuffer(body, np.uint8, offset=_HEADER.size).reshape(end - start, -1))

    def save(self, entries: Sequence[tuple[Owner, bytes, Span]]) -> None:
        """Each span comes with the fingerprint of the prompt that it ends."""
        if time.monotonic() < self._resting_until:
            return
        rows = []
        for owner, fingerprint, span in entries:
            body = _HEADER.pack(span.start, span.end, _NO_TIME if owner.since is None else owner.since)
            data = self._store.code_tagger.attach(body + span.codes.tobytes(), self._name, fingerprint.hex())
            rows.append(PromptCodes(owner.user_id, owner.since, self._name, data))
        try:
            self._store.save_prompt_codes(rows, self._capacity)
        except StoreError as error:
            self._rest(error)

    def close(self) -> None:
        self._store.close()

    def _rest(self, error: StoreError) -> None:
        log.warning("doing without saved codes for %g seconds: %s", _REST_SECONDS, error)
        self._resting_until = time.monotonic() + _REST_SECONDS
