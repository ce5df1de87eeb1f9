"""From one replica's figures to a service's memory and replicas.

    replicas for memory = active users ÷ users that fit in the cache
    replicas for rate   = rate × (1 ÷ peak rate + cold share × (a rebuild + a partial reply)) ÷ UTILISATION
    hours to warm       = active users × a rebuild ÷ replicas ÷ the rebuilds' share of a core

It takes the larger count, with one worker in each replica and no spare.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ckv_models.errors import InputError
from ckv_server.settings import ServerSettings

UTILISATION = 0.7
"""The share of its peak rate that a replica is given, which leaves room for bursts and a neighbour's loss."""


@dataclass(frozen=True)
class Figures:
    """Of one replica with one worker."""

    bytes_per_user: int  # All that a resident user costs.
    full_kv_bytes_per_user: int  # fp16 K and V alone, for the same events.
    pool_bytes: int
    process_bytes: int  # Libraries, weights and the item index.
    replica_rate: float  # Requests a second for resident users, at saturation.
    rebuild_seconds: float  # To encode one user's history.
    partial_seconds: float = 0.0  # For a partial reply in its place. Zero if it would leave nothing out.
    sample_bytes: int = 0  # What live quality takes from the largest cache that is allowed.


@dataclass(frozen=True)
class Demand:
    users: int
    active_users: int  # Those to keep resident.
    history: int
    rate: float
    cache_bytes: int  # The most that one replica may have.
    event_bytes: float | None = None  # In the store.
    cold_share: float = 0.0  # Of the requests: those whose user has no codes.
    rebuild_percent: int = ServerSettings.rebuild_percent


def check_demand(demand: Demand) -> None:
    if not 0 <= demand.cold_share <= 1:
        raise InputError("--cold-share must be from 0 to 1")
    if demand.active_users > demand.users:
        raise InputError("--active-users is more than --users")


def plan(figures: Figures, demand: Demand) -> dict[str, Any]:
    """The full cache is credited with our rate and process, and charged for nothing but K and V."""
    events, fleet = (
        demand.users * demand.history,
        _fleet(figures, demand, figures.bytes_per_user, figures.pool_bytes + figures.sample_bytes),
    )
    rebuild_hours = demand.active_users * figures.rebuild_seconds / 3600
    return {
        "demand": asdict(demand),
        "figures": asdict(figures),
        **fleet,
        "full_cache": _fleet(figures, demand, figures.full_kv_bytes_per_user, 0),
        "target_rate_per_replica": _planned_rate(figures, demand),
        "rebuild_replica_hours": rebuild_hours,
        "hours_to_warm_after_retrain": rebuild_hours / fleet["replicas"] / (demand.rebuild_percent / 100),
        "stored_event_bytes": None if demand.event_bytes is None else round(events * demand.event_bytes),
    }


def _planned_rate(figures: Figures, demand: Demand) -> float:
    """A cold user is charged for both a partial reply and a rebuild."""
    cold = demand.cold_share * (figures.partial_seconds + figures.rebuild_seconds)
    return UTILISATION * figures.replica_rate / (1 + cold * figures.replica_rate)


def _fleet(figures: Figures, demand: Demand, bytes_per_user: int, fixed_bytes: int) -> dict[str, int]:
    if (held := (demand.cache_bytes - fixed_bytes) // bytes_per_user) < 1:
        raise InputError(f"--cache-bytes must be at least {fixed_bytes + bytes_per_user} to hold one user")
    for_memory = -(-demand.active_users // held)
    for_rate = math.ceil(demand.rate / _planned_rate(figures, demand))
    replicas = max(for_memory, for_rate)
    cache = fixed_bytes + -(-demand.active_users // replicas) * bytes_per_user
    memory = cache + 2 * figures.process_bytes  # A swap holds two models.
    return {
        "resident_bytes": demand.active_users * bytes_per_user,
        "replicas_for_memory": for_memory,
        "replicas_for_rate": for_rate,
        "replicas": replicas,
        "cache_bytes_per_replica": cache,
        "memory_bytes_per_replica": memory,
        "memory_bytes": replicas * memory,
    }
