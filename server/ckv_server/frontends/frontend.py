"""A front end's process. It has no model and no store, and imports no torch."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, cast

import uvloop
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

import collectivekv  # noqa: F401  # It registers the descriptors of every service.
from ckv_server.frontends.remote import RemoteEngine
from ckv_server.frontends.wire import Traits
from ckv_server.handlers.endpoints import Endpoint
from ckv_server.handlers.job_calls import JobCalls
from ckv_server.handlers.parsing import Parser
from ckv_server.metrics import Metrics
from ckv_server.settings import ServerSettings
from ckv_server.transports import Ports, answering, stop_signal

log = logging.getLogger(__name__)


@dataclass
class _Service:
    descriptor: ServiceDescriptor
    endpoints: dict[str, Endpoint]


def run(engine_socket: Path, settings: ServerSettings, ports: Ports) -> None:
    """Until SIGTERM. It answers once it has met the engine."""
    uvloop.run(_run(engine_socket, settings, ports))
    log.info("stopped")


async def _run(engine_socket: Path, settings: ServerSettings, ports: Ports) -> None:
    engine, metrics = RemoteEngine(settings), Metrics(frontend=True)
    connection = asyncio.create_task(engine.stay_connected(engine_socket))
    hello = await engine.hello
    stop = stop_signal()
    own = JobCalls(Parser(settings, lambda: cast(Any, engine.status.item_sizes)), engine, settings, metrics)
    services = [_service(name, traits, own, engine) for name, traits in hello.services.items()]
    async with answering(services, hello.version, lambda: engine.status.ready, ports, settings, metrics):
        await stop.wait()
        log.info("draining")
    connection.cancel()


def _service(name: str, traits: dict[str, Traits], own: JobCalls, engine: RemoteEngine) -> _Service:
    descriptor = descriptor_pool.Default().FindServiceByName(name)
    endpoints = dict(own.endpoints) if descriptor is own.descriptor else {}
    for rpc in descriptor.methods:
        if rpc.name not in endpoints:
            assert not (rpc.client_streaming or rpc.server_streaming), "only unary calls can be passed on"
            kind = message_factory.GetMessageClass(rpc.output_type)
            endpoints[rpc.name] = Endpoint(partial(_pass_on, engine, rpc.full_name, kind), *traits[rpc.name])
    return _Service(descriptor, endpoints)


async def _pass_on(
    engine: RemoteEngine, method: str, kind: type[Message], request: Message, deadline: float = inf
) -> Message:
    return kind.FromString(await engine.call(method, request.SerializeToString(), deadline))
