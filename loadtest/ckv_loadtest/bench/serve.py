"""Calls for each second of server CPU, with durable writes, beside a grpc.aio handler that does nothing."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from ckv_loadtest import session
from ckv_loadtest.bench.harness import Options, collective
from ckv_loadtest.bench.servers import full_window_histories, on_core, saturate, start_server
from ckv_loadtest.local_server import ServerProcess
from ckv_loadtest.traffic import Traffic
from ckv_models.errors import InputError
from collectivekv._channel import Endpoint

_ROUNDS = 5
_K = 10


def run(options: Options) -> dict[str, Any]:
    """`batch` callers keep each server busy. Every request stores a new event and gets ten items."""
    callers, users = options.batch or 128, options.users or 1000
    traffic = Traffic(full_window_histories(options.config, users), users, _K, seed=0)
    with on_core(0):
        empty = ServerProcess("ckv_loadtest.bench.empty_server")
    with (
        empty,
        tempfile.TemporaryDirectory() as directory,
        start_server(collective(options.config), Path(directory), "--device", str(options.device)) as ours,
        on_core(-1),
    ):
        rates = session.run(_measure(ours, empty, traffic, callers, options.seconds))
    return {
        "callers": callers,
        "users": users,
        **{f"{name}_calls_per_cpu_second": rate for name, rate in rates.items()},
        "unary_share_of_empty": rates["unary"] / rates["empty_unary"],
        "streamed_over_unary": rates["streamed"] / rates["unary"],
    }


async def _measure(
    ours: ServerProcess, empty: ServerProcess, traffic: Traffic, callers: int, seconds: float
) -> dict[str, float]:
    async with (
        session.prepared(Endpoint(ours.target), traffic) as to_ours,
        session.connected(Endpoint(empty.target)) as to_empty,
    ):
        cases = {
            "unary": (ours, to_ours, False),
            "empty_unary": (empty, to_empty, False),
            "streamed": (ours, to_ours, True),
            "empty_streamed": (empty, to_empty, True),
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
