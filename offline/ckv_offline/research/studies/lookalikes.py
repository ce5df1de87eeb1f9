"""Groups of near-identical users, to leave out of training.

After MI-UE, where shrinking the spread within a class spoils what a model learns from it. We take only that
sign, and look for it: a group whose histories hardly vary. No mutual information is estimated.
"""

import numpy as np

from ckv_offline.data.histories import Histories
from ckv_offline.data.lookalikes import FEWEST_ITEMS, FEWEST_USERS, SIMILARITY, find_lookalikes
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Finding, NoChange, Setting

QUESTION = "Are some users copies of each other?"

_LISTED = 100


def run(context: StudyContext) -> Finding:
    log, groups = context.histories, find_lookalikes(context.histories)
    flagged, copies = np.zeros(len(log.starts), bool), len(exact_duplicates(log))
    flagged[[user for group in groups for user in group]] = True
    count, share = int(flagged.sum()), float(log.lengths[flagged].sum() / log.lengths.sum())
    found = f"{count:,} near-identical users, with {share:.1%} of the events"
    none = f"No {FEWEST_USERS} users stand out by sharing an unusual history of {FEWEST_ITEMS} items or more."
    advice = f"Leave out {found}, and give the plan to ckv train, since this model has learned from them."
    plan = context.plan.with_settings({"methods.lookalikes": SIMILARITY})
    return Finding(
        (
            f"There are {found}; results.json names the largest groups' members." if count else none,
            f"Dropping exact duplicates would leave out {copies:,} users, however ordinary their histories.",
        ),
        {"users": count, "groups": [[log.user_ids[user] for user in group] for group in groups[:_LISTED]]},
        {"exact_duplicates": copies},
        Bars("users", ["lookalikes", "exact duplicates"], {"left out": [count, copies]}),
        Setting(advice, plan, needs_gain=False, users=~flagged) if count else NoChange(none),
    )


def exact_duplicates(log: Histories) -> list[int]:
    """The control: users with the same items as an earlier user, in any order."""
    firsts: dict[bytes, int] = {}
    keys = (np.sort(log.items[start:end]).tobytes() for start, end in zip(log.starts, log.ends, strict=True))
    return [user for user, key in enumerate(keys) if key and firsts.setdefault(key, user) != user]
