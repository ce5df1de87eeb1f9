"""Calls for each second of server CPU, with durable writes, beside a grpc.aio handler that does nothing."""

import statistics
import tempfile
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path
from typing import Any

from ckv_loadtest import session
from ckv_loadtest.bench.harness import Options
from ckv_loadtest.bench.servers import histories_for, on_core, saturate, start_server
from ckv_loadtest.local_server import ServerProcess
from ckv_loadtest.traffic import Traffic
from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_server.engine.footprint import footprint
from collectivekv._channel import Endpoint

_ROUNDS = 5
_K = 10


def run(options: Options) -> dict[str, Any]:
    """`batch` callers keep each server busy. Every request stores a new event and gets ten items."""
    callers, users = options.batch or 128, options.users or (200 if options.trained else 1000)
    traffic = Traffic(histories_for(options, users), users, _K, seed=0)
    twins = options.twins()
    bundles = {"": twins["collective"]} | ({"full_": twins["full"]} if options.trained else {})
    with ExitStack() as stack:
        with on_core(0):
            servers = {"empty_": stack.enter_context(ServerProcess("ckv_loadtest.bench.empty_server"))}
        for name, bundle in bundles.items():
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            flags = "--device", str(options.device), "--cache-bytes", str(_room(bundle, users))
            servers[name] = stack.enter_context(start_server(bundle, directory, *flags))
        with on_core(-1):
            rates = session.run(_measure(servers, traffic, callers, options.seconds))
    return {
        "callers": callers,
        "users": users,
        **{f"{name}_calls_per_cpu_second": rate for name, rate in rates.items()},
        "unary_share_of_empty": rates["unary"] / rates["empty_unary"],
        "streamed_share_of_empty": rates["streamed"] / rates["empty_streamed"],
        "streamed_over_unary": rates["streamed"] / rates["unary"],
    }


def _room(bundle: Bundle, users: int) -> int:
    """Every user stays resident, whatever the cache."""
    return (1 << 30) + users * footprint(bundle.model).resident_bytes_per_user


async def _measure(
    servers: dict[str, ServerProcess], traffic: Traffic, callers: int, seconds: float
) -> dict[str, float]:
    async with AsyncExitStack() as stack:
        cases: dict[str, tuple[ServerProcess, Any, bool]] = {}
        for name, server in servers.items():
            endpoint = Endpoint(server.target)
            opening = session.connected(endpoint) if name == "empty_" else session.prepared(endpoint, traffic)
            connection = await stack.enter_async_context(opening)
            cases |= {
                f"{name}unary": (server, connection, False),
                f"{name}streamed": (server, connection, True),
            }
        rates: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(_ROUNDS):
            for name, (server, connection, stream) in cases.items():
                before = server.metric("process_cpu_seconds_total")
                tally = await saturate(connection.transport(stream, 60), traffic, callers, seconds / _ROUNDS)
                if tally.errors:
                    raise InputError(f"requests failed during the benchmark: {dict(tally.errors)}")
                rates[name].append(
                    tally.sent / max(server.metric("process_cpu_seconds_total") - before, 0.01)
                )
    return {name: statistics.median(found) for name, found in rates.items()}
