"""The Python client for CollectiveKV. These names, and the stubs in `collectivekv.v1`, are the public API."""

from collectivekv._client import Client
from collectivekv._types import (
    ClientError,
    Event,
    EventOutcome,
    IngestResult,
    Recommendations,
    RecommendRequest,
    ScoredItem,
)

__all__ = [
    "Client",
    "ClientError",
    "Event",
    "EventOutcome",
    "IngestResult",
    "RecommendRequest",
    "Recommendations",
    "ScoredItem",
]
