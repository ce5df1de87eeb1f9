from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LoadModelRequest(_message.Message):
    __slots__ = ("path", "traffic_share")
    PATH_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_SHARE_FIELD_NUMBER: _ClassVar[int]
    path: str
    traffic_share: float
    def __init__(self, path: _Optional[str] = ..., traffic_share: _Optional[float] = ...) -> None: ...

class RollbackModelRequest(_message.Message):
    __slots__ = ("model_version", "immediate")
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    IMMEDIATE_FIELD_NUMBER: _ClassVar[int]
    model_version: str
    immediate: bool
    def __init__(self, model_version: _Optional[str] = ..., immediate: bool = ...) -> None: ...

class PromoteCanaryRequest(_message.Message):
    __slots__ = ("model_version",)
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    model_version: str
    def __init__(self, model_version: _Optional[str] = ...) -> None: ...

class DropCanaryRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LiveQuality(_message.Message):
    __slots__ = ("model_version", "next_events", "hits", "hit_rate", "hit_rate_low", "hit_rate_high", "recommended_items", "catalogue_items")
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NEXT_EVENTS_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    HIT_RATE_LOW_FIELD_NUMBER: _ClassVar[int]
    HIT_RATE_HIGH_FIELD_NUMBER: _ClassVar[int]
    RECOMMENDED_ITEMS_FIELD_NUMBER: _ClassVar[int]
    CATALOGUE_ITEMS_FIELD_NUMBER: _ClassVar[int]
    model_version: str
    next_events: int
    hits: int
    hit_rate: float
    hit_rate_low: float
    hit_rate_high: float
    recommended_items: int
    catalogue_items: int
    def __init__(self, model_version: _Optional[str] = ..., next_events: _Optional[int] = ..., hits: _Optional[int] = ..., hit_rate: _Optional[float] = ..., hit_rate_low: _Optional[float] = ..., hit_rate_high: _Optional[float] = ..., recommended_items: _Optional[int] = ..., catalogue_items: _Optional[int] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("model_version", "previous_model_version", "warnings", "encoder_version", "canary_version", "canary_share", "live_quality")
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_VERSION_FIELD_NUMBER: _ClassVar[int]
    CANARY_VERSION_FIELD_NUMBER: _ClassVar[int]
    CANARY_SHARE_FIELD_NUMBER: _ClassVar[int]
    LIVE_QUALITY_FIELD_NUMBER: _ClassVar[int]
    model_version: str
    previous_model_version: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    encoder_version: str
    canary_version: str
    canary_share: float
    live_quality: _containers.RepeatedCompositeFieldContainer[LiveQuality]
    def __init__(self, model_version: _Optional[str] = ..., previous_model_version: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ..., encoder_version: _Optional[str] = ..., canary_version: _Optional[str] = ..., canary_share: _Optional[float] = ..., live_quality: _Optional[_Iterable[_Union[LiveQuality, _Mapping]]] = ...) -> None: ...
