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
    effects: Tensor  # The logit that an average user clicks each.
    stands_for: Tensor  # How many labelled impressions. Where only some items' are kept, those stand for all.

    @property
    def expected(self) -> Tensor:
        return self.effects.sigmoid()

    @property
    def weights(self) -> Tensor:
        """Of each event's value in attention. A non-click counts against its item, the more so if rare."""
        return (self.outcomes != Outcome.PASSED_OVER).to(self.effects) - self.expected / 2


HALF_LIVES = (float("inf"), 16.0, 3.0)  # In events.
_GROUPS = len(HALF_LIVES) + 2  # And the events of the candidate's category, and those of its item.
TALLIES = 4 * _GROUPS
_DOUBT = 2.0  # One over the variance of users' logits. About eight impressions halve it at even odds.


def tallies(past: Past, recency: Tensor, items: Tensor, categories: Tensor, mean_effect: Tensor) -> Tensor:
    """[batch, m, TALLIES] for [batch, m] candidates. `recency` is [half-lives, batch, m or 1, n].

    The first of each group of four is the log of the user's odds over an average user's on the same events,
    shrunk toward zero. The next two say how many labelled and unlabelled events there are. The last is the
    mean effect of what was shown, which tells what the app's own ranker knows of the user.
    """
    unlabelled, clicks, passed_over = ((past.outcomes == outcome).to(past.effects) for outcome in Outcome)
    weighed = (passed_over, past.expected, 1 - past.expected, past.effects - mean_effect)
    each = torch.stack((unlabelled, clicks, *(past.stands_for * x for x in weighed)), dim=-1)
    alike = (
        categories[..., None] == past.categories.where(past.categories > 0, -1)[:, None],
        items[..., None] == past.items[:, None],
    )
    sums = [*(recency @ each).expand(-1, *items.shape, -1), *((recency[0] * same) @ each for same in alike)]
    unlabelled, clicks, misses, due_clicks, due_misses, appeal = torch.stack(sums, dim=2).unbind(-1)
    # As if the user had also had some impressions at the average rate.
    more_clicks, more_misses = _DOUBT / (-mean_effect).sigmoid(), _DOUBT / mean_effect.sigmoid()
    lift = ((clicks + more_clicks) / (due_clicks + more_clicks)).log()
    lift = lift - ((misses + more_misses) / (due_misses + more_misses)).log()
    shown = due_clicks + due_misses
    parts = (
        lift,
        shown / (shown + more_clicks + more_misses),
        unlabelled.log1p() / 4,
        appeal / (shown + _DOUBT),
    )
    return torch.stack(parts, dim=-1).flatten(2)
