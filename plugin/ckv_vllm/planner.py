"""The scheduler's half of the connector: which slots to fill from the store, and which to save."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ckv_models.errors import InputError
from ckv_vllm.saved import Owner, PromptCache, Span, Withheld


class Load(NamedTuple):
    slots: NDArray[np.int64]
    codes: NDArray[np.uint8]


class Save(NamedTuple):
    owner: Owner
    fingerprint: bytes
    start: int
    slots: NDArray[np.int64]


@dataclass
class Plan(KVConnectorMetadata):
    """For the worker: the loads go before a step, and the saves after it."""

    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)


@dataclass
class _Visit:
    request: Request
    owner: Owner
    offered: Span | None = None  # What vLLM was last told that it could load.
    saves: bool = False
    loaded: int = 0


class Planner:
    def __init__(self, cache: PromptCache, window: int, block_size: int) -> None:
        self._cache, self._window, self._block_size = cache, window, block_size
        self._visits: dict[str, _Visit] = {}
        self._errors: dict[str, str] = {}
        self._loads: list[Load] = []
        self._withheld: list[Request] = []

    def add(self, request: Request) -> None:
        """An exception here would stop the engine, so a bad request is served and told what was wrong."""
        try:
            owner = Owner.from_params(request.kv_transfer_params, request.cache_salt, time.time())
            if owner and request.resumable:
                raise InputError("the codes of a streamed prompt are not saved")
        except (InputError, UnicodeError) as error:
            self._errors[request.request_id] = str(error)
            return
        if owner:
            self._visits[request.request_id] = _Visit(request, owner)

    def match(self, request: Request, cached: int) -> int | None:
        """How many events the store adds to the `cached` that vLLM has. None asks to be called again.

        It is called each time a request is about to start or resume, and keeps nothing from the last time.
        """
        if (visit := self._visits.get(request.request_id)) is None:
            return 0
        visit.offered, visit.saves = None, False
        try:
            span = self._cache.load(visit.owner, request.prompt_token_ids)
        except Withheld:
            if not cached:
                return 0
            self._withheld.append(request)  # vLLM's own blocks hold the same codes, expanded.
            return None
        visit.saves = span is None or span.end < request.num_prompt_tokens
        if span is None:
            return 0
        end = min(span.end, request.num_tokens - 1)  # The last event is the query.
        start = max(cached, self._first_held(end))
        if not span.start <= start < end:
            visit.saves |= start < span.start  # They were saved from smaller blocks.
            return 0
        visit.offered = Span(start, span.codes[start - span.start : end - span.start])
        return end - cached

    def allocated(self, request: Request, blocks: list[int]) -> None:
        """vLLM has taken the last offer."""
        visit = self._visits[request.request_id]
        span, visit.offered = visit.offered, None
        assert span is not None
        self._loads.append(Load(self._slots(blocks, span.start, span.end), span.codes))
        visit.loaded = len(span.codes)

    def plan(self, step: SchedulerOutput) -> Plan:
        """Codes are saved in the step that ends a prompt, while its blocks are certain to be held."""
        plan, self._loads = Plan(self._loads), []
        while self._withheld:  # Had `match` set this, vLLM would have ignored its answer.
            self._withheld.pop().skip_reading_prefix_cache = True
        for request_id, count in step.num_scheduled_tokens.items():
            visit = self._visits.get(request_id)
            if not (visit and visit.saves):
                continue
            tokens = visit.request.prompt_token_ids
            if 0 < len(tokens) - visit.request.num_computed_tokens <= count:
                [blocks] = step.kv_connector_block_state.get_block_ids(request_id)
                start = self._first_held(len(tokens) - 1)
                slots = self._slots(blocks, start, len(tokens))
                plan.saves.append(Save(visit.owner, visit.owner.fingerprint(tokens), start, slots))
        return plan

    def finish(self, request: Request) -> dict[str, Any] | None:
        """The reply's `kv_transfer_params`."""
        if visit := self._visits.pop(request.request_id, None):
            return {"loaded_events": visit.loaded}
        error = self._errors.pop(request.request_id, None)
        return None if error is None else {"error": error}

    def _first_held(self, position: int) -> int:
        """The start of the oldest block that the event at `position` attends to.

        That block is loaded whole, because vLLM's prefix cache may hand it to a shorter prompt.
        """
        return max(0, position - self._window + 1) // self._block_size * self._block_size

    def _slots(self, blocks: list[int], start: int, end: int) -> NDArray[np.int64]:
        block, offset = np.divmod(np.arange(start, end), self._block_size)
        numbers = np.array(blocks, np.int64)[block]
        assert numbers.all(), "vLLM has freed a block inside the window"  # Block 0 stands for none.
        return numbers * self._block_size + offset
