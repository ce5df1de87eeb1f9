"""A reply's items as protobuf has them, spliced from each item's own bytes.

Making a string and a message for each of 100 items would cost about as much as finding them.
"""

from collections.abc import Sequence

import numpy as np

from ckv_kernels.cpu.select import splice
from ckv_server.engine.filters import Ranking
from collectivekv.v1 import recommender_pb2 as pb

_SCORE_BYTES = 4


def _up_to_score(item_id: str) -> bytes:
    """A reply of this one item, less the score that ends it."""
    reply = pb.RecommendResponse()
    reply.items.add(item_id=item_id, score=1)
    return reply.SerializeToString()[:-_SCORE_BYTES]


class ItemBytes:
    def __init__(self, item_ids: Sequence[str]) -> None:
        ids = [item_id.encode() for item_id in item_ids]
        sizes = np.fromiter(map(len, ids), np.int64, len(ids))
        # What surrounds an id depends on its length alone.
        samples = {size: _up_to_score("x" * size) for size in np.unique(sizes).tolist()}
        frames = {size: (sample[: -size - 1], sample[-1:]) for size, sample in samples.items()}
        parts = [each.join(frames[len(each)]) for each in ids]
        self._bytes = np.frombuffer(b"".join(parts), np.uint8)
        self._starts = np.cumsum([0, *map(len, parts)])
        self.of(
            Ranking(np.zeros(0, np.int64), np.zeros(0, np.float32))
        )  # Compiles now, so that no request waits.

    def of(self, ranking: Ranking) -> bytes | None:
        """None if it has an item past the last."""
        complete, spliced = splice(self._bytes, self._starts, ranking.items, ranking.scores)
        return spliced.tobytes() if complete else None


def of_named(item_ids: Sequence[str], scores: Sequence[float]) -> bytes:
    reply = pb.RecommendResponse()
    for item_id, score in zip(item_ids, scores, strict=True):
        reply.items.add(item_id=item_id, score=score)
    return reply.SerializeToString()
