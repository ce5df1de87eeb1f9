from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class LoadModelRequest(_message.Message):
    __slots__ = ("path",)
    PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    def __init__(self, path: _Optional[str] = ...) -> None: ...

class RollbackModelRequest(_message.Message):
    __slots__ = ("model_version", "immediate")
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    IMMEDIATE_FIELD_NUMBER: _ClassVar[int]
    model_version: str
    immediate: bool
    def __init__(self, model_version: _Optional[str] = ..., immediate: bool = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("model_version", "previous_model_version", "warnings", "encoder_version")
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_VERSION_FIELD_NUMBER: _ClassVar[int]
    model_version: str
    previous_model_version: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    encoder_version: str
    def __init__(self, model_version: _Optional[str] = ..., previous_model_version: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ..., encoder_version: _Optional[str] = ...) -> None: ...
