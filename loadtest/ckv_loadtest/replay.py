"""Served quality: the evaluation's test cases, asked of a real server through gRPC."""

import asyncio
import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ckv_loadtest import session
from ckv_loadtest.traffic import Traffic
from ckv_models.errors import InputError
from ckv_offline.data.histories import Cases
from ckv_offline.metrics.ranks import metrics
from collectivekv._channel import Endpoint
from collectivekv.v1 import recommender_pb2 as pb

log = logging.getLogger(__name__)

_CALLERS = 16


def replay(endpoint: Endpoint, cases: Cases, model_version: str, k: int) -> dict[str, float]:
    """Each case gets a reserved user, who is warmed up one event short of the history.

    That event then comes with the request, so both the encoder and the one-token step are used.
    """
    source, firsts = cases.histories, cases.firsts
    earlier = replace(
        source,
        user_ids=[source.user_ids[user] for user in cases.users[firsts]],
        starts=cases.starts[firsts],
        ends=cases.ends[firsts] - 1,
    )
    traffic, ranks = Traffic.copying(earlier), np.full(len(cases), np.inf)
    remaining = zip(traffic.user_ids, np.split(np.arange(len(cases)), firsts[1:]), strict=True)

    async def ask(transport: Any) -> None:
        for user_id, case in remaining:
            target = cases.ends[case[0]]
            request = pb.RecommendRequest(user_id=user_id, k=k)
            event = request.events.add(item_id=source.item_ids[source.items[target - 1]])
            event.event_type = source.input_type(target - 1)
            if source.times[target]:
                event.time.FromMicroseconds(int(source.times[target - 1]))
                request.time.FromMicroseconds(int(source.times[target]))
            if isinstance(answer := await transport.ask(request), str):
                raise InputError(f"the server at {endpoint.target} failed a request: {answer}")
            found = {item.item_id: rank for rank, item in enumerate(answer.items)}
            ranks[case] = [
                found.get(source.item_ids[item], np.inf) for item in source.items[cases.targets[case]]
            ]

    async def run() -> None:
        async with session.connected(endpoint) as server:
            answer = await server.transport(False, 60).ask(pb.RecommendRequest())
        if not isinstance(answer, str) and answer.model_version != model_version:
            raise InputError(
                f"the server has model {answer.model_version}, and the bundle is {model_version}"
            )
        async with session.prepared(endpoint, traffic) as server:
            log.info("asking for %d users' next items", len(firsts))
            await asyncio.gather(*(ask(server.transport(False, 60)) for _ in range(_CALLERS)))

    session.run(run())
    return metrics(torch.from_numpy(ranks), k, cases.groups)
