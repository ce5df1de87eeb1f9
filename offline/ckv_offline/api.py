"""The vectors whose inner products are a model's scores."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_offline.data.histories import Histories
from ckv_offline.tasks.next_item.ranking import has_known_events, user_vectors


def vectors_of_items(bundle: Bundle) -> tuple[list[str], NDArray[np.float32]]:
    vectors = bundle.for_next_item("item_vectors").model.output_head.search_vectors()
    return list(bundle.item_ids), vectors.detach().cpu().numpy().copy()


@torch.no_grad()
def vectors_of_users(bundle: Bundle, log: Histories, time: int) -> tuple[list[str], NDArray[np.float32]]:
    """As of `time`, which a later event counts as. A user with no event that the model knows has none."""
    model, log = bundle.model, replace(log, times=np.minimum(log.times, time)).numbered_by(bundle)
    users = np.flatnonzero(has_known_events(model, log, log.starts, log.ends))
    vectors = model.item_vectors[:0]
    if len(users):
        vectors = user_vectors(model, log, log.starts[users], log.ends[users], np.full(len(users), time))
    return [log.user_ids[user] for user in users], model.output_head.search_queries(vectors).cpu().numpy()
