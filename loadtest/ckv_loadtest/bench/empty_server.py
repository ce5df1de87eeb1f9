"""The ceiling for any grpc.aio service: the same messages and event loop, and a handler that does nothing."""

from typing import Any

import grpc
import prometheus_client
import uvloop

from collectivekv.v1 import recommender_pb2 as pb
from collectivekv.v1 import recommender_pb2_grpc


class _Empty(recommender_pb2_grpc.RecommenderServiceServicer):
    async def Recommend(self, request: pb.RecommendRequest, context: Any) -> pb.RecommendResponse:
        return pb.RecommendResponse()

    async def StreamRecommend(self, requests: Any, context: Any) -> None:
        async for request in requests:
            await context.write(pb.RecommendResponse(request_id=request.request_id))


async def _serve() -> None:
    server = grpc.aio.server()
    recommender_pb2_grpc.add_RecommenderServiceServicer_to_server(_Empty(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    metrics, _ = prometheus_client.start_http_server(0, "127.0.0.1")
    await server.start()
    print(f"Serving on 127.0.0.1:{port}, with metrics at http://127.0.0.1:{metrics.server_port}/", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve())
