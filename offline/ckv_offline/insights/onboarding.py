"""The items to ask a new user about, by expected information gain, and what to do with the answers.

As in DiffBED, questions are chosen among the plausible ones, but the prior is a finite mixture of tastes and
not a diffusion model.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.insights.tastes import Answers, Tastes, learn_tastes

_PLAUSIBLE = 200  # Questions come from this many of the items that are likeliest to get a yes.
_MOST_OUTCOMES = 256


class Question(NamedTuple):
    item: int
    bits: float  # What its answer tells about the taste, beyond the answers to the questions before it.
    chance: float  # Of a yes.


def onboard(
    bundle: Bundle, histories: Histories, count: int, yes: Sequence[str], no: Sequence[str], shortlist: int
) -> dict[str, Any]:
    """The next `count` questions, and the `Recommend` request for the answers so far."""
    if unknown := [item_id for item_id in (*yes, *no) if item_id not in bundle.item_index]:
        raise InputError(f"the model does not know the item {unknown[0]!r}")
    if both := set(yes) & set(no):
        raise InputError(f"the item {min(both)!r} has both answers")
    index, names = bundle.item_index, bundle.item_ids
    answers = {index[item_id]: True for item_id in yes} | {index[item_id]: False for item_id in no}
    tastes = learn_tastes(bundle, histories.known_to(index), list(answers))
    allowed = tastes.items[tastes.likeliest(answers, shortlist)]
    return {
        "model_version": bundle.version,
        "items": [
            {"item_id": names[item], "information_bits": bits, "chance_of_yes": chance}
            for item, bits, chance in choose_questions(tastes, answers, count)
        ],
        "request": {
            "k": shortlist,
            "events": [{"item_id": names[item]} for item, answer in answers.items() if answer],
            "allow": {"item_ids": [names[item] for item in allowed]},
        },
    }


def choose_questions(tastes: Tastes, answers: Answers, count: int) -> list[Question]:
    """Greedily, so that they tell most together: a near copy of an earlier question adds little.

    The gain is H(answer) − H(answer | taste), averaged over how the earlier questions may be answered.
    """
    columns = tastes.likeliest(answers, _PLAUSIBLE)
    chances, rng = tastes.chances[:, columns].astype(np.float64), np.random.default_rng(0)
    posterior = tastes.posterior(answers).astype(np.float64)
    noise = _entropy(chances)
    odds, beliefs = np.ones(1), posterior[None]  # Each outcome of the questions so far, and its posterior.
    questions, taken = [], np.zeros(len(columns), bool)
    for _ in range(min(count, len(columns))):
        gains = odds @ (_entropy(beliefs @ chances) - beliefs @ noise)
        best = int(np.where(taken, -np.inf, gains).argmax())
        taken[best], yes = True, chances[:, best]
        item = int(tastes.items[columns[best]])
        questions.append(Question(item, max(0.0, float(gains[best])), float(posterior @ yes)))
        odds, beliefs = _branch(odds, beliefs, yes, rng)
    return questions


def _branch(
    odds: NDArray[np.float64],
    beliefs: NDArray[np.float64],
    yes: NDArray[np.float64],
    rng: np.random.Generator,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Splits each outcome by one more answer. Past a limit, a random sample of them stands for all."""
    joint = np.concatenate((beliefs * yes, beliefs * (1 - yes)))
    odds, beliefs = np.tile(odds, 2) * joint.sum(1), joint / joint.sum(1, keepdims=True)
    if len(odds) <= _MOST_OUTCOMES:
        return odds, beliefs
    drawn = rng.choice(len(odds), _MOST_OUTCOMES, p=odds / odds.sum())
    return np.full(_MOST_OUTCOMES, 1 / _MOST_OUTCOMES), beliefs[drawn]


def _entropy(chances: NDArray[np.float64]) -> NDArray[np.float64]:
    return (special.entr(chances) + special.entr(1 - chances)) / np.log(2)
