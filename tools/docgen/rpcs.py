"""The page of RPCs, from the descriptors and the comments of the .proto files."""

from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor, ServiceDescriptor

from ckv_offline.research.markdown import table
from ckv_server.handlers.status import Code
from ckv_server.http.openapi import _comments
from collectivekv.v1 import admin_pb2, catalogue_pb2, recommender_pb2
from docgen.markdown import attribute_docstrings, page, prose


def _comment(owner: Descriptor | EnumDescriptor | ServiceDescriptor, *member: str) -> str:
    return prose(_comments(owner.file.name).get(".".join((owner.name, *member)), ""))


def _field(field: FieldDescriptor) -> str:
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    return f"`{field.name}{'{}' if is_map else '[]' * field.is_repeated}`"


def _rows(owner: Descriptor | EnumDescriptor) -> Iterator[tuple[str, str, str]]:
    """Members with no comment share the first row."""
    if isinstance(owner, EnumDescriptor):
        members = [(f"`{value.name}`", _comment(owner, value.name)) for value in owner.values[1:]]
    else:
        members = [(_field(field), _comment(owner, field.name)) for field in owner.fields]
    plain = ", ".join(name for name, comment in members if not comment), _comment(owner)
    for index, row in enumerate([plain] * any(plain) + [member for member in members if member[1]]):
        yield "" if index else f"**{owner.name}**", *row


def render() -> str:
    parts = [
        "The package `collectivekv.v1`. [Its files](../../proto/collectivekv/v1) have the types, and "
        "[the settings](settings.md#server) most limits. `[]` marks a list, and `{}` a map."
    ]
    for module in (recommender_pb2, catalogue_pb2, admin_pb2):
        file = module.DESCRIPTOR
        [service] = file.services_by_name.values()
        rpcs = ((f"`{rpc.name}`", _comment(service, rpc.name)) for rpc in service.methods)
        owners = *file.message_types_by_name.values(), *file.enum_types_by_name.values()
        parts += [f"## {service.name}", _comment(service), table(("RPC", "Does"), rpcs)]
        parts.append(table(("Message", "Fields", "Meaning"), (row for o in owners for row in _rows(o))))
    codes = ((f"`{name}`", meaning) for name, meaning in attribute_docstrings(Code).items())
    return page("RPCs", *parts, "## Status codes", table(("Code", "Means"), codes))
