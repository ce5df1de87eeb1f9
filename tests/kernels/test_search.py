"""The screen's bounds hold, and so its results are exact, on vectors chosen to strain them."""

import numpy as np
import pytest
import torch

from ckv_models.devices import use_threads
from ckv_server.engine.filters import Filter
from ckv_server.engine.retrieval import ItemSearch

ITEMS = 1500


def spiky(rng, shape):
    return rng.standard_cauchy(shape)


def uneven(rng, shape):
    return rng.normal(size=shape) * np.exp(3 * rng.normal(size=(shape[0], 1)))


def nearly_equal(rng, shape):
    return 1 + 1e-3 * rng.normal(size=shape)


def in_one_sum(rng, shape):
    """Every product has one sign and goes to the same 16 bits."""
    return (np.arange(shape[1]) % 4 < 2) * rng.choice([-1.0, 1.0], (shape[0], 1)) * rng.uniform(0.9, 1, shape)


def few_distinct(rng, shape):
    return rng.integers(-1, 2, (5, shape[1]))[rng.integers(5, size=shape[0])].astype(float)


@pytest.fixture(autouse=True)
def as_in_a_server():
    use_threads(1)  # Which flushes denormals to zero.


@pytest.mark.parametrize("width", [1, 6, 32, 129, 1024])
@pytest.mark.parametrize("make", [spiky, uneven, nearly_equal, in_one_sum, few_distinct])
def test_it_finds_what_float64_finds(make, width):
    rng = np.random.default_rng(width)
    for biased in (False, True):
        vectors, queries = (torch.from_numpy(make(rng, (rows, width))).float() for rows in (ITEMS, 39))
        queries[0], queries[1] = 0, queries[1] * 1e-20
        if biased:
            vectors = torch.column_stack((vectors.clamp(-6e4, 6e4), torch.randn(ITEMS))).half().float()
            queries = torch.column_stack((queries, torch.ones(len(queries))))
        depths = rng.choice([1, 7, 100, 700, 2 * ITEMS], len(queries))
        found = ItemSearch(vectors, torch.ones(ITEMS), biased=biased).search(queries, [*map(Filter, depths)])
        exact = (queries.double() @ vectors.double().T).numpy()
        sizes = (queries.abs() @ vectors.abs().T).numpy()  # Of the terms, which set float32's error.
        for scores, size, k, ranking in zip(exact, sizes, depths, found, strict=True):
            assert len(set(ranking.items)) == min(k, ITEMS) and (np.diff(ranking.scores) <= 0).all()
            assert (abs(ranking.scores - scores[ranking.items]) <= 2e-6 * size[ranking.items]).all()
            assert (np.delete(scores - 2e-6 * size, ranking.items) <= ranking.scores[-1]).all()


def test_a_reply_does_not_depend_on_its_batch_and_ties_go_by_number():
    rng = np.random.default_rng(0)
    vectors, queries = torch.from_numpy(few_distinct(rng, (ITEMS, 16))).float(), torch.randn(7, 16)
    search = ItemSearch(vectors, torch.ones(ITEMS))
    for query, ranking in zip(queries, search.search(queries, [Filter(400)] * 7), strict=True):
        [alone] = search.search(query[None], [Filter(400)])
        assert alone.items.tolist() == ranking.items.tolist() and (alone.scores == ranking.scores).all()
        assert (np.diff(ranking.items)[np.diff(ranking.scores) == 0] > 0).all()


def test_a_query_that_is_not_finite_shows_in_its_own_scores_alone():
    vectors, queries = torch.randn(ITEMS, 16), torch.randn(3, 16)
    queries[1, 5] = torch.nan
    found = ItemSearch(vectors, torch.ones(ITEMS)).search(queries, [Filter(5)] * 3)
    assert np.isnan(found[1].scores).all() and len(found[1].scores) == 5
    assert found[2].items.tolist() == (vectors @ queries[2]).topk(5).indices.tolist()
