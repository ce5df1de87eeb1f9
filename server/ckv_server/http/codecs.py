"""Messages as JSON or in binary. A body is decoded in its handler, which can then count a failure."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, json_format
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.message import Message
from protobuf.wkt import FileDescriptorSet

from ckv_models.errors import InputError
from ckv_server.handlers.parsing import decode
from ckv_server.settings import ServerSettings
from ckv_store.items import MAX_VECTOR_LENGTH


class Body(NamedTuple):
    size: int
    decode: Callable[[], Message]  # Raises `InputError`.


class BinaryCodec:
    def name(self) -> str:
        return "proto"

    def encode(self, message: Message) -> bytes:
        return message.SerializeToString()

    def decode(self, data: bytes | bytearray, message_class: Any) -> Any:
        return Body(len(data), partial(decode, message_class, bytes(data)))


class JsonCodec:
    """Connect's own protobuf library writes JSON eight times as fast as Google's, which does it in Python.
    But deeply nested input overflows its stack, so Google's does the reading."""

    def __init__(self, files: Iterable[FileDescriptor], settings: ServerSettings) -> None:
        described: dict[str, descriptor_pb2.FileDescriptorProto] = {}
        for file in files:
            _describe(file, described)
        packed = descriptor_pb2.FileDescriptorSet(file=described.values()).SerializeToString()
        self._registry = FileDescriptorSet.from_binary(packed).to_registry()
        self._longest_list = max(
            MAX_VECTOR_LENGTH,
            settings.max_filter_ids,
            settings.max_candidates,
            settings.max_events,
            settings.max_tags,
            settings.max_batch_requests,
        )

    def name(self) -> str:
        return "json"

    def encode(self, message: Message) -> bytes:
        described = self._registry.message(message.DESCRIPTOR.full_name)
        assert described
        return described.type.from_binary(message.SerializeToString()).to_json().encode()

    def decode(self, data: bytes | bytearray, message_class: Any) -> Any:
        return Body(len(data), partial(self._read, data, message_class))

    def _read(self, data: bytes | bytearray, kind: type[Message]) -> Message:
        """An unknown field is refused: a misspelt `userId` would otherwise get an anonymous user's reply."""
        try:
            value = json.loads(data or b"{}", object_pairs_hook=self._object)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not JSON: {error}") from None
        if not isinstance(value, dict):
            raise InputError("the body must be a JSON object")
        try:
            return json_format.ParseDict(value, kind())
        except (json_format.ParseError, ValueError, TypeError, OverflowError, SystemError) as error:
            reason = " ".join(str(error).split()).encode(errors="replace").decode()
            raise InputError(f"the body is not a valid {kind.DESCRIPTOR.name}: {reason}") from None

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Refuses what is past every limit, before the slow part."""
        found = dict(pairs)
        if len(found) < len(pairs):
            raise InputError("an object of the body has the same key twice")
        for key, value in pairs:
            if isinstance(value, list | dict) and len(value) > self._longest_list:
                raise InputError(
                    f"{key[:40]!r} has {len(value)} entries; no list may have over {self._longest_list}"
                )
        return found


def _describe(file: FileDescriptor, described: dict[str, descriptor_pb2.FileDescriptorProto]) -> None:
    """Adds it after its imports."""
    for imported in file.dependencies:
        _describe(imported, described)
    described[file.name] = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
    for message in described[file.name].message_type:
        _name_fields(message, file.message_types_by_name[message.name])


def _name_fields(message: descriptor_pb2.DescriptorProto, known: Descriptor) -> None:
    """Generated Python leaves JSON names out of its descriptors."""
    for field in message.field:
        field.json_name = known.fields_by_name[field.name].json_name
    for nested in message.nested_type:
        _name_fields(nested, known.nested_types_by_name[nested.name])
