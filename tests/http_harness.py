"""Calls to a server's HTTP port, with the standard library alone."""

import http.client
import json
import ssl
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

import grpc
from google.protobuf import json_format, message_factory

from collectivekv.v1 import admin_pb2, catalogue_pb2, recommender_pb2

SERVICES = [
    service
    for module in (recommender_pb2, catalogue_pb2, admin_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
UNARY = {
    f"/{service.full_name}/{rpc.name}": rpc
    for service in SERVICES
    for rpc in service.methods
    if not rpc.client_streaming
}
RECOMMEND = "/collectivekv.v1.RecommenderService/Recommend"
JSON = {"Content-Type": "application/json"}


def connection_to(url, tls_ca=None, tls_cert=None, tls_key=None):
    if not tls_ca:
        return http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    context = ssl.create_default_context(cafile=tls_ca)
    if tls_cert:
        context.load_cert_chain(tls_cert, tls_key)
    return http.client.HTTPSConnection(urlsplit(url).netloc, timeout=120, context=context)


def send(url, path=RECOMMEND, body=b"{}", headers=JSON, method="POST", **tls):
    """The status, the headers and the body, on a connection of its own."""
    with closing(connection_to(url, **tls)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


class _Failure(grpc.RpcError):
    def __init__(self, code, message):
        self.code, self.details = lambda: grpc.StatusCode[code.upper()], lambda: message


def _call(url, path, tls, message, timeout, metadata):
    headers = JSON | dict(metadata) | {"Connect-Timeout-Ms": str(int(1000 * timeout))}
    try:
        status, _, body = send(url, path, json_format.MessageToJson(message), headers, **tls)
    except (OSError, http.client.HTTPException) as error:
        raise _Failure("unavailable", str(error)) from None
    if status != 200:
        raise _Failure(**json.loads(body))
    return json_format.Parse(body, message_factory.GetMessageClass(UNARY[path].output_type)())


def over_http(client, url, **tls):
    """Makes a `Client` send its unary calls as JSON, so that one test serves for both transports."""
    assert client._methods.keys() >= {rpc.name for rpc in UNARY.values()}
    client._methods |= {rpc.name: partial(_call, url, path, tls) for path, rpc in UNARY.items()}
    return client
