"""What a model's cache costs in memory, by the engine's own accounting."""

from array import array
from dataclasses import dataclass

from ckv_models.cache_layout import SPARE_EVENTS, CacheLayout
from ckv_models.config import ModelConfig
from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_server.engine.pasts import Past
from ckv_server.engine.state import host_bytes, seen_room


@dataclass(frozen=True)
class Footprint:
    pool_bytes: int
    resident_bytes_per_user: int  # Codes, times, page slack, seen items, the trail and bookkeeping.
    full_kv_bytes_per_user: int  # fp16 K and V alone.


def default_page_size(config: ModelConfig) -> int:
    return 16 if config.window <= 512 else 64


def pool_bytes(model: SequenceModel) -> int:
    return sum(
        p.nbytes for module in model.modules() if isinstance(module, Pool) for p in module.parameters()
    )


def footprint(model: SequenceModel) -> Footprint:
    """For a full window and trail of distinct items, at the point in a page that wastes the most."""
    config, page_size = model.config, default_page_size(model.config)
    pages = -(-(config.window + SPARE_EVENTS + page_size - 2) // page_size)
    history = config.history or 0
    past = Past(array("I", range(history)), array("q", range(min(history, SPARE_EVENTS + 1))))
    seen = seen_room(min(max(config.window, history), config.items))
    resident = pages * page_size * CacheLayout(config).event_bytes + host_bytes(pages, seen, past)
    return Footprint(pool_bytes(model), resident, config.window * config.full_kv_bytes_per_event)
