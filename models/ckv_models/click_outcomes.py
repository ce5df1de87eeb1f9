"""What a user did with each event of a history, and what that says about their next click.

A model that counts non-clicks numbers an event `outcome × items + item`, and its cache keeps that number.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor


class Outcome(IntEnum):
    UNLABELLED = 0  # A click whose like may have been passed over unrecorded, so it tells no click rate.
    CLICKED = 1
    PASSED_OVER = 2


class Past(NamedTuple):
    """[batch, n] events, oldest first."""

    items: Tensor
    categories: Tensor
    outcomes: Tensor
    expected: Tensor  # The chance that an average user clicks each.

    @property
    def weights(self) -> Tensor:
        """Of each event's value in attention. A non-click counts against its item, the more so if rare."""
        return (self.outcomes != Outcome.PASSED_OVER).to(self.expected) - self.expected / 2


HALF_LIVES = (float("inf"), 16.0, 3.0)  # In events.
_GROUPS = len(HALF_LIVES) + 2  # And the events of the candidate's category, and those of its item.
TALLIES = 3 * _GROUPS
_DOUBT = 2.0  # One over the variance of users' logits. About eight impressions halve it.


def tallies(past: Past, recency: Tensor, items: Tensor, categories: Tensor) -> Tensor:
    """[batch, m, TALLIES] for [batch, m] candidates. `recency` is [half-lives, batch, m or 1, n].

    The first of each group of three estimates how far the user's logit lies above an average user's, by
    one Newton step. The others say how many labelled and unlabelled events there are.
    """
    labelled = (past.outcomes != Outcome.UNLABELLED).to(past.expected)
    surprise = labelled * ((past.outcomes == Outcome.CLICKED).to(labelled) - past.expected)
    each = torch.stack((surprise, labelled * past.expected * (1 - past.expected), 1 - labelled), dim=-1)
    alike = (
        categories[..., None] == past.categories.where(past.categories > 0, -1)[:, None],
        items[..., None] == past.items[:, None],
    )
    sums = [*(recency @ each).expand(-1, *items.shape, -1), *((recency[0] * same) @ each for same in alike)]
    surprise, evidence, unlabelled = torch.stack(sums, dim=2).unbind(-1)
    parts = surprise / (evidence + _DOUBT), evidence / (evidence + _DOUBT), unlabelled.log1p() / 4
    return torch.stack(parts, dim=-1).flatten(2)
