"""Another system's lists, scored on our cases. They count as they stand, with no filter of ours.

That system must not have seen the test events. For leave-one-out, its lists must be built without each user's
last event.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from ckv_offline.data.histories import Cases
from ckv_offline.files.frames import Source
from ckv_offline.files.recommendations import read_lists
from ckv_offline.tasks.next_item.ranking import Ranks


class Outside(NamedTuple):
    ranks: Ranks
    facts: dict[str, Any]  # What may make the comparison unfair to it.


def outside_ranks(source: Source, cases: Cases, k: int) -> Outside:
    """A user's one list answers all their cases. With none, they are misses."""
    log, (users, places) = cases.histories, np.unique(cases.users, return_inverse=True)
    lists = read_lists(source, [log.user_ids[user] for user in users], log.item_ids)
    bounds = np.searchsorted(lists.users, np.arange(len(users) + 1))
    ranks, with_seen = np.full((2, len(cases)), np.inf), set()
    for target, user in enumerate(places.tolist()):
        items, given = (column[bounds[user] : bounds[user + 1]] for column in (lists.items, lists.ranks))
        seen = np.isin(items, log.items[cases.starts[target] : cases.ends[target]])
        if (not target or places[target - 1] != user) and seen[given < k].any():
            with_seen.add(user)
        for place in np.flatnonzero(items == log.items[cases.targets[target]]):
            ranks[:, target] = given[place], np.inf if seen[place] else given[place] - seen[:place].sum()
    sizes = np.diff(bounds)
    facts = {
        "users_without_list": int((sizes == 0).sum()),
        "users_with_short_list": int(((sizes > 0) & (sizes < k)).sum()),
        "users_with_seen_items": len(with_seen),
        "users_with_unknown_items": len(np.unique(lists.users[(lists.items < 0) & (lists.ranks < k)])),
    }
    return Outside(Ranks(*torch.from_numpy(ranks)), facts)
