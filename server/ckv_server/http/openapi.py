"""An OpenAPI description, made from the descriptors and from the comments of the .proto files."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor, ServiceDescriptor

from ckv_server.http.routes import unary_methods

Schema = dict[str, Any]

_LONG = {"type": "string", "pattern": "^-?[0-9]+$"}  # Protobuf's JSON quotes 64-bit integers.
_SCALARS: dict[int, Schema] = {
    FieldDescriptor.CPPTYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.CPPTYPE_DOUBLE: {"type": "number", "format": "double"},
    FieldDescriptor.CPPTYPE_FLOAT: {"type": "number", "format": "float"},
    FieldDescriptor.CPPTYPE_INT32: {"type": "integer", "format": "int32"},
    FieldDescriptor.CPPTYPE_INT64: _LONG,
    FieldDescriptor.CPPTYPE_STRING: {"type": "string"},
    FieldDescriptor.CPPTYPE_UINT32: {"type": "integer", "minimum": 0},
    FieldDescriptor.CPPTYPE_UINT64: _LONG,
}
_FAILURE = {
    "type": "object",
    "description": "Why a call failed. The code is gRPC's, in lower case, such as invalid_argument.",
    "properties": {"code": {"type": "string"}, "message": {"type": "string"}},
}
_TIMEOUT = {
    "name": "Connect-Timeout-Ms",
    "in": "header",
    "description": "The call's deadline, in milliseconds from now.",
    "schema": {"type": "integer", "minimum": 1},
}
_DECLARATION = re.compile(
    r"(?m)^(?P<comment>(?: *//.*\n)*)"
    r"(?:(?:message|enum|service) (?P<outer>\w+)| +rpc (?P<rpc>\w+)| +[^/\n]*?(?P<field>\w+) = \d)"
)


def openapi(services: Sequence[ServiceDescriptor]) -> dict[str, Any]:
    schemas: dict[str, Schema] = {"Failure": _FAILURE}
    paths = {
        path: {
            "post": {
                "operationId": rpc.name,
                "tags": [service.name],
                **_comment(service.file, f"{service.name}.{rpc.name}"),
                "parameters": [{"$ref": "#/components/parameters/timeout"}],
                "requestBody": {"required": True, **_content(_message(rpc.input_type, schemas))},
                "responses": {
                    "200": {"description": "The reply.", **_content(_message(rpc.output_type, schemas))},
                    "default": {"description": "A failure.", **_content(_reference("Failure"))},
                },
            }
        }
        for service in services
        for path, rpc in unary_methods(service).items()
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "CollectiveKV",
            "version": "v1",
            "description": "Protobuf's JSON: a reply leaves out fields that are empty, zero or false.",
        },
        "tags": [{"name": service.name, **_comment(service.file, service.name)} for service in services],
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "parameters": {"timeout": _TIMEOUT},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _content(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _message(message: Descriptor, schemas: dict[str, Schema]) -> Schema:
    """Adds it to `schemas`, with all that it holds."""
    if message.full_name == "google.protobuf.Timestamp":
        return {"type": "string", "format": "date-time"}
    if message.name not in schemas:
        schema = schemas[message.name] = {"type": "object", **_comment(message.file, message.name)}
        schema["properties"] = {
            field.json_name: _field(field, schemas) | _comment(message.file, f"{message.name}.{field.name}")
            for field in message.fields
        }
    return _reference(message.name)


def _field(field: Any, schemas: dict[str, Schema]) -> Schema:
    if (message := field.message_type) and message.GetOptions().map_entry:
        return {"type": "object", "additionalProperties": _field(message.fields_by_name["value"], schemas)}
    if message:
        schema = _message(message, schemas)
    elif field.enum_type:
        schema = {"type": "string", "enum": [value.name for value in field.enum_type.values]}
    else:
        schema = _SCALARS[field.cpp_type]
    is_list = hasattr(getattr(message_factory.GetMessageClass(field.containing_type)(), field.name), "extend")
    return {"type": "array", "items": schema} if is_list else schema


def _comment(file: FileDescriptor, name: str) -> Schema:
    return {"description": text} if (text := _comments(file.name).get(name)) else {}


@cache
def _comments(file_name: str) -> dict[str, str]:
    """Generated code has none, so they come from the source, which is installed beside it."""
    package, _, path = file_name.partition("/")
    comments, outer = {}, ""
    for found in _DECLARATION.finditer(files(package).joinpath(path).read_text(encoding="utf-8")):
        outer = found["outer"] or outer
        name = found["outer"] or f"{outer}.{found['rpc'] or found['field']}"
        comments[name] = " ".join(re.sub(r"(?m)^ *//", "", found["comment"]).split())
    return comments
