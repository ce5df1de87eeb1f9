"""The Python client for CollectiveKV. These names, and the stubs in `collectivekv.v1`, are the public API."""

from collectivekv._async_client import AsyncClient
from collectivekv._client import Client
from collectivekv._types import (
    ClientError,
    DeleteResult,
    Event,
    EventOutcome,
    HistoryPage,
    IngestResult,
    Item,
    ItemUpdate,
    LiveQuality,
    MergeResult,
    ModelStatus,
    Recommendations,
    RecommendRequest,
    ScoredItem,
    TagFilter,
)

__all__ = [
    "AsyncClient",
    "Client",
    "ClientError",
    "DeleteResult",
    "Event",
    "EventOutcome",
    "HistoryPage",
    "IngestResult",
    "Item",
    "ItemUpdate",
    "LiveQuality",
    "MergeResult",
    "ModelStatus",
    "RecommendRequest",
    "Recommendations",
    "ScoredItem",
    "TagFilter",
]
