import numpy as np

from ckv_server.engine.filters import Ranking
from ckv_server.serving.item_bytes import ItemBytes, of_named
from collectivekv.v1.recommender_pb2 import RecommendResponse


def test_spliced_items_parse_as_the_librarys_own_do():
    rng = np.random.default_rng(0)
    ids = ["", "\0", "007", "é" * 64, *("x" * size for size in (*range(115, 135), 256, 20_000))]
    spliced = ItemBytes(ids)
    for count in (0, 1, 60):
        items = rng.integers(len(ids), size=count)
        scores = rng.choice([0, -0.0, 1 / 3, -np.inf, 1e-42], count).astype(np.float32)
        expected = RecommendResponse.FromString(of_named([ids[item] for item in items], scores.tolist()))
        assert RecommendResponse.FromString(spliced.of(Ranking(items, scores))) == expected
    assert spliced.of(Ranking(np.array([0, len(ids)]), np.zeros(2, np.float32))) is None
