"""What a finished training run says against using its model."""

import logging

from torch import Tensor

from ckv_offline.data.histories import Cases
from ckv_offline.metrics.comparison import FEWEST_USERS
from ckv_offline.metrics.ranks import metrics
from ckv_offline.tasks.next_item.ranking import popularity_ranks

log = logging.getLogger(__name__)


def warn_of_doubts(
    best_epoch: int, ndcg: float, validation: Cases, popularity: Tensor, include_seen: bool, warm: bool
) -> None:
    if best_epoch == 0:
        weights = "those of the bundle that it started from" if warm else "random"
        log.warning(f"warning: no epoch improved on the start, so the transformer's weights are {weights}")
    if (cases := len(validation.firsts)) < FEWEST_USERS:
        log.warning(f"warning: validation on {cases} of the log's events is too little to judge the model by")
        return
    ranks = popularity_ranks(popularity, validation, include_seen).served
    if ndcg <= (rival := metrics(ranks, groups=validation.groups)["ndcg@10"]):
        log.warning(
            f"warning: validation NDCG@10 is {ndcg:.4f}, and popularity alone gets {rival:.4f}; "
            "train for longer or on more events, and run ckv evaluate before you serve this model"
        )
