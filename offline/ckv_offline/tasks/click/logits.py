"""A click model's logits for logged impressions, as a server would have given them."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ckv_models.click_hold import MOST_HELD, Hold, held_events
from ckv_models.click_model import ClickModel
from ckv_offline.data.impressions import Impressions
from ckv_offline.tasks.click.pieces import Pieces, as_read_by

_BATCH = 2048


def model_logits(model: ClickModel, known: Impressions) -> NDArray[np.float32]:
    """`known` is in the model's numbering."""
    logits = moving_logits(model, known)
    return logits + hold_shifts(model, known, hold) if (hold := model.config.hold) else logits


def popularity_logits(model: ClickModel, known: Impressions) -> NDArray[np.float32]:
    """Each item's click rate in training. An unknown item, which a server leaves unscored, gets the mean."""
    prior = model.prior.cpu().numpy()
    return np.append(prior, prior.mean())[known.items]


@torch.no_grad()
def moving_logits(model: ClickModel, known: Impressions) -> NDArray[np.float32]:
    """With no level held, as in training."""
    logits, scorable = popularity_logits(model, known), known.items >= 0
    places = np.flatnonzero(scorable)
    for batch in Pieces(known.take(scorable), model, _BATCH):
        found = model.logits(batch.candidates, model.prefill(batch.history, batch.known), batch.context)
        logits[places[batch.places[batch.real].cpu().numpy()]] = found[batch.real].cpu().numpy()
    return logits


def hold_shifts(model: ClickModel, known: Impressions, hold: Hold) -> NDArray[np.float32]:
    """What takes each logit back to the level that its user had when the period began."""
    log = as_read_by(model, known)
    settled, until, times = log.ends.copy(), hold.settled_until(log.times), log.events.times
    for _ in range(MOST_HELD):
        earlier = np.flatnonzero(settled > log.events.starts[log.users])
        settled[earlier] -= times[settled[earlier] - 1] > until[earlier]
    settled = log.ends - held_events(log.ends - settled, log.history_lengths, model.config.window)
    shifts, moved = np.zeros(len(log), np.float32), (settled < log.ends) & (log.items >= 0)
    if moved.any():
        before, now = (_levels(model, replace(log, ends=x).take(moved), hold) for x in (settled, log.ends))
        shifts[moved] = before - now
    return shifts


def _levels(model: ClickModel, log: Impressions, hold: Hold) -> NDArray[np.float32]:
    new = (np.diff(log.users, prepend=-1) | np.diff(log.ends, prepend=-1)) != 0
    each = replace(log, context={}).take(np.flatnonzero(new).repeat(len(hold.items)))
    logits = moving_logits(model, replace(each, items=np.tile(np.array(hold.items, np.int32), new.sum())))
    return logits.reshape(-1, len(hold.items)).mean(1)[new.cumsum() - 1]
