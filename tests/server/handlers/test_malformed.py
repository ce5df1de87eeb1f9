"""Generated requests to every RPC: the server may refuse them, but never fails itself."""

import random
from collections import Counter

import grpc
import pytest
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor

from collectivekv.v1 import admin_pb2, catalogue_pb2, recommender_pb2
from light_caller import STATUSES
from service_harness import ADMIN, LONG, events_of

METHODS = {
    f"/{service.full_name}/{method.name}": method
    for module in (recommender_pb2, catalogue_pb2, admin_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
PLAIN = ["u", "item-1", "item-7", "item-199", "bundle"]
ODD = [
    "",
    "\0",
    "a\0b",
    " ",
    "'\"",
    "%s{}",
    "é" * 128,
    "é" * 129,
    "😀" * 3000,
    "=",
    "f" + "_" * 20 + "w==",
    "gAAAAAAAAAAAAAAAAAAAAA==",
    ".",
]
NUMBERS = [0, 0, 1, 5, 500, 501, -1, 999_999_999, 2**31 - 1, -(2**31)]
SECONDS = [0, 1, -1, 10**9, 10**12, -62_135_596_800, 253_402_300_799, 2**63 - 1, -(2**63)]
REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "PERMISSION_DENIED"}


def value(rng, field, oddness):
    odd = rng.random() < oddness
    if field.type == FieldDescriptor.TYPE_STRING:
        return rng.choice(ODD if odd else PLAIN)
    if field.type == FieldDescriptor.TYPE_BOOL:
        return rng.random() < 0.5
    return rng.choice(SECONDS if field.name == "seconds" else NUMBERS) if odd else rng.randrange(20)


def fill(rng, message, oddness, depth=0):
    for field in message.DESCRIPTOR.fields:
        if rng.random() < (
            0.1 if field.name == "item_id" else 0.7 if depth and field.name == "user_id" else 0.3
        ):
            continue
        held = getattr(message, field.name)
        if hasattr(held, "extend"):
            for _ in range(rng.choice([1, 2, 40] if depth or rng.random() > 0.05 else [257, 1001, 2049])):
                fill(rng, held.add(), oddness, depth + 1) if field.message_type else held.append(
                    value(rng, field, oddness)
                )
                if message.DESCRIPTOR.name.startswith("Batch") and len(held) >= 3:
                    break
        elif field.message_type and field.message_type.GetOptions().map_entry:
            key, text = field.message_type.fields
            for _ in range(rng.choice([1, 2, 40])):
                held[value(rng, key, oddness)] = value(rng, text, oddness)
        elif field.message_type:
            held.SetInParent()
            fill(rng, held, oddness, depth + 1)
        else:
            setattr(message, field.name, value(rng, field, oddness))
    return message


def generated(rng, method):
    """Bytes: a message with odd values, often damaged afterwards."""
    message = message_factory.GetMessageClass(method.input_type)()
    data = bytearray(fill(rng, message, rng.choice([0, 0.03, 0.5])).SerializeToString()[: 1 << 21])
    damage = rng.random()
    if damage < 0.1:
        return rng.randbytes(rng.randrange(40))
    if data and damage < 0.2:
        del data[rng.randrange(len(data)) :]
    elif data and damage < 0.35 and method.name != "LoadModel":  # Its paths stay the ones listed here.
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def codes(channel, path, method, data):
    options = {"timeout": 120, "metadata": [("authorization", f"Bearer {ADMIN}")]}
    try:
        if method.client_streaming:
            replies = [
                *map(
                    recommender_pb2.RecommendResponse.FromString,
                    channel.stream_stream(path)(iter([data] * 2), **options),
                )
            ]
            assert len(replies) == 2
        else:
            reply = channel.unary_unary(path)(data, **options)
            if method.name != "BatchRecommend":
                return ["OK"]
            replies = recommender_pb2.BatchRecommendResponse.FromString(reply).responses
    except grpc.RpcError as error:
        return [error.code().name]
    return [STATUSES[reply.error.code] for reply in replies]


@pytest.mark.parametrize("path", METHODS)
def test_no_request_is_an_internal_error(server, path):
    rng, seen, calls = random.Random(path), Counter(), 1500 if LONG else 60
    with grpc.insecure_channel(server.target) as channel:
        for _ in range(calls):
            seen.update(codes(channel, path, METHODS[path], generated(rng, METHODS[path])))
    assert seen.keys() <= {"OK", *REFUSALS} and len(seen) > 1, seen
    assert server.client().recommend(events=events_of([1])).source == "model"
    print(path, calls, dict(seen))
