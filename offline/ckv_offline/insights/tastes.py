"""A prior over a new user's taste, from the users of a log."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import sparse, special

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories, sample_users

Answers = Mapping[int, bool]
"""Whether the user said yes to each item asked about, by the model's item number, in the order asked."""

_USERS, _TASTES, _ITEMS = 20_000, 1024, 2000
_NEIGHBOURS = 0.3  # Times the square root of the number of users.
_ACTIVITY = 0.5  # The weight of a history's log length beside its direction, in finding neighbours.
_SMOOTHING = 1.0  # Average users added to each neighbourhood, so that no answer is impossible.


@dataclass(frozen=True)
class Tastes:
    """A new user has one of these tastes, each as likely as any other, and answers by its chances."""

    items: NDArray[np.intp]  # The model's item numbers, those that the most users have first.
    chances: NDArray[np.float32]  # [tastes, items]: of a yes, strictly between 0 and 1.

    @cached_property
    def column(self) -> dict[int, int]:
        return {item: column for column, item in enumerate(self.items.tolist())}

    def posterior(self, answers: Answers) -> NDArray[np.float32]:
        chances = self.chances[:, [self.column[item] for item in answers]]
        likelihoods = np.where(list(answers.values()), chances, 1 - chances)
        return special.softmax(np.log(likelihoods).sum(1))

    def likeliest(self, answers: Answers, count: int) -> NDArray[np.intp]:
        """The columns of the unanswered items that are most likely to get a yes, best first."""
        order = np.argsort(-(self.posterior(answers) @ self.chances), kind="stable")
        return order[~np.isin(self.items[order], list(answers))][:count]


def learn_tastes(bundle: Bundle, known: Histories, also: Sequence[int] = ()) -> Tastes:
    """A taste is the share of some user's neighbours who have each item. The model says who is near.

    `known` is in the model's numbering. The tastes cover the most common items, and those in `also`.
    """
    if not len(active := np.flatnonzero(known.lengths)):
        raise InputError("the model knows none of the log's items")
    users = sample_users(known, active, _USERS)
    has = _sets([np.unique(known.items[known.starts[u] : known.ends[u]]) for u in users], len(known.item_ids))
    counts = has.sum(0)
    common = np.argsort(-counts, kind="stable")[: min(_ITEMS, np.count_nonzero(counts))]
    items = np.concatenate((common, np.setdiff1d(np.array(also, np.intp), common)))

    vectors = bundle.model.item_vectors.detach().cpu().numpy()
    directions = F.normalize(torch.from_numpy(has @ (vectors - counts @ vectors / counts.sum())))
    places = torch.column_stack((directions, _ACTIVITY * torch.from_numpy(has.sum(1)).log()))
    anchors = np.random.default_rng(0).permutation(len(users))[:_TASTES]
    size = math.ceil(_NEIGHBOURS * len(users) ** 0.5)
    neighbours = torch.cdist(places[anchors], places).topk(size, largest=False).indices.numpy()

    yeses = (_sets(list(neighbours), len(users)) @ has[:, items]).toarray()
    average = (counts[items] + 0.5) / (len(users) + 1)
    return Tastes(items, ((yeses + _SMOOTHING * average) / (size + _SMOOTHING)).astype(np.float32))


def _sets(sets: Sequence[NDArray[np.integer]], columns: int) -> sparse.csr_array:
    """A row for each set, with ones for its members."""
    offsets = np.cumsum([0, *map(len, sets)])
    ones = np.ones(offsets[-1], np.float32)
    return sparse.csr_array((ones, np.concatenate(sets), offsets), (len(sets), columns))
