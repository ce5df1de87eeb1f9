"""The shortest histories after which the full and the compressed model expect different categories.

After next-symbol L*, which learns an automaton from a sequence model's answers. Ours is Angluin's L* on one
Moore machine whose output is both models' answer, cut short by a budget of queries. A transformer is not
finite, so the machine only guides the search: every history that is reported was put to both models.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from ckv_offline.data.histories import Histories
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Check, Finding
from ckv_offline.tasks.next_item.ranking import item_scores

QUESTION = "On which short histories do the full and the compressed model part?"

QUERIES, LONGEST, SHOWN = 2000, 12, 10
_CATEGORIES, _STATES, _TESTS, _AT_ONCE = 6, 32, 64, 256
_MINUTE = 60_000_000  # Between events.
_APART, _FAR_APART = 0.05, 0.3  # Total variation between the two models' chances of each category.

Word = tuple[int, ...]


class Answer(NamedTuple):
    full: int  # The likeliest next category.
    compressed: int  # The same, unless the models part: a near tie does not count.
    far: bool = False


def run(context: StudyContext) -> Finding:
    models, rng = Models(context), context.rng()
    if len(models.items) < 2:
        return Finding.inconclusive("The items form only one category.", "There is nothing to tell apart.")
    ours, control = Oracle(models.answers), Oracle(models.answers)
    machine = learn(ours, len(models.items), rng)
    fresh = ask_at_random(control, len(models.items), rng, len(ours.known))
    agreement = float(np.mean([machine.answer(word) == control.known[word] for word in fresh]))
    parted, at_random = ours.partings(), control.partings()
    far = [word for word in parted if ours.known[word].far]
    found = f"Of {len(ours.known):,} histories, the models part on {len(parted):,}"
    found += f", the shortest of {len(parted[0])} events, and on {len(far):,} widely" if parted else ""
    rows = [
        [*map(str, ours.known[word][:2]), *(context.bundle.item_ids[item] for item in models.history(word))]
        for word in [*dict.fromkeys(far[:SHOWN] + parted)][:SHOWN]
    ]
    return Finding(
        (
            f"{found}; among as many random ones they part on {len(at_random):,}.",
            f"An automaton of {len(machine.states)} states over {len(models.items)} categories chose the "
            f"histories, and predicts both models on {agreement:.0%} of the random ones.",
        ),
        {"states": len(machine.states), "agreement": agreement, "lengths": [*map(len, parted[:SHOWN])]},
        {"queries": len(ours.known), "random_lengths": [*map(len, at_random[:SHOWN])]},
        None,
        Check(not far, f"{found}{'; raise --bytes, and replay those listed' if far else ''}."),
        listings={"Where they part": [["Full expects", "Compressed expects", "History"], *rows]}
        if rows
        else {},
    )


class Models:
    """A category's first event in a history is its most popular item, its second the next, and so on."""

    def __init__(self, context: StudyContext) -> None:
        self._context, self._scored = context, context.scored_items
        classes = context.item_classes(self._scored, _CATEGORIES)
        self._member = (classes[:, None] == classes.unique()).float()
        self.items = [self._scored[column > 0].tolist() for column in self._member.T]

    def history(self, word: Word) -> list[int]:
        return [self.items[x][word[:at].count(x) % len(self.items[x])] for at, x in enumerate(word)]

    def answers(self, words: Sequence[Word]) -> list[Answer]:
        context, ends = self._context, np.cumsum([*map(len, words)])
        items = np.array([item for word in words for item in self.history(word)], np.int32)
        times, starts = _MINUTE * np.arange(len(items)), np.append(0, ends[:-1])
        log = Histories([], context.histories.item_ids, items, times, starts, ends)
        full, ours = (
            item_scores(model, log, starts, ends, times[ends - 1] + _MINUTE)[:, self._scored].softmax(1)
            @ self._member
            for model in (context.full, context.compressed)
        )
        apart = (full - ours).abs().sum(1) / 2 * (full.argmax(1) != ours.argmax(1))
        other = torch.where(apart >= _APART, ours.argmax(1), full.argmax(1))
        return list(map(Answer, full.argmax(1).tolist(), other.tolist(), (apart >= _FAR_APART).tolist()))


class _Spent(Exception):
    """No queries are left."""


@dataclass
class Oracle:
    answers: Callable[[Sequence[Word]], list[Answer]]
    budget: int = QUERIES
    known: dict[Word, Answer] = field(default_factory=dict)

    def __call__(self, words: Sequence[Word]) -> tuple[Answer | None, ...]:
        """The empty history has no answer."""
        new = [word for word in dict.fromkeys(words) if word and word not in self.known]
        allowed = new[: self.budget - len(self.known)]
        for part in (allowed[first : first + _AT_ONCE] for first in range(0, len(allowed), _AT_ONCE)):
            self.known.update(zip(part, self.answers(part), strict=True))
        if allowed != new:
            raise _Spent
        return tuple(map(self.known.get, words))

    def partings(self) -> list[Word]:
        """Shortest first."""
        return sorted((word for word, x in self.known.items() if x.full != x.compressed), key=len)


@dataclass(frozen=True)
class Machine:
    states: dict[Word, Answer | None]  # Each is named by the shortest history that reaches it.
    moves: dict[Word, Word]  # From a state and one more category.

    def path(self, word: Word) -> list[Word]:
        return list(accumulate(word, lambda state, x: self.moves.get((*state, x), state), initial=Word()))

    def answer(self, word: Word) -> Answer | None:
        return self.states[self.path(word)[-1]]


def learn(ask: Oracle, letters: int, rng: np.random.Generator) -> Machine:
    """The last machine that the budget completed. It stops early if as many tests show no new distinction."""
    suffixes, machine = [Word()], Machine({(): None}, {})
    with suppress(_Spent):
        for _ in range(ask.budget // _TESTS):
            machine = _close(ask, letters, suffixes)
            states = list(machine.states)
            tests = [
                states[rng.integers(len(states))] + _random(letters, LONGEST // 2, rng) for _ in range(_TESTS)
            ]
            wrong = [word for word, x in zip(tests, ask(tests), strict=True) if x != machine.answer(word)]
            if word := min(wrong, key=len, default=()):
                # Somewhere, putting a state in the place of the events that reach it changes the answer.
                found = ask([state + word[at:] for at, state in enumerate(machine.path(word))])
                split = next(word[at:] for at in range(len(word), 0, -1) if found[at] != found[at - 1])
                suffixes += [split] * (split not in suffixes)
    return machine


def _close(ask: Oracle, letters: int, suffixes: list[Word]) -> Machine:
    """Histories share a state if every suffix gets the same answer. Past `_STATES`, the likest one serves."""
    queue, moves = [Word()], {}
    states: dict[tuple, Word] = {ask(suffixes): ()}
    for state in queue:
        words = [(*state, x) for x in range(letters)]
        ask([word + suffix for word in words for suffix in suffixes])  # In one batch.
        for word in words:
            row = ask([word + suffix for suffix in suffixes])
            if row not in states and len(states) < _STATES:
                states[row] = word
                queue.append(word)
            moves[word] = states[max(states, key=lambda other: sum(map(operator.eq, row, other)))]
    return Machine({word: row[0] for row, word in states.items()}, moves)


def ask_at_random(ask: Oracle, letters: int, rng: np.random.Generator, count: int) -> list[Word]:
    """The control: `count` distinct histories, each drawn with a length from 1 to `LONGEST`."""
    words = [*dict.fromkeys(_random(letters, LONGEST, rng) for _ in range(4 * count))][:count]
    ask(words)
    return words


def _random(letters: int, longest: int, rng: np.random.Generator) -> Word:
    return tuple(rng.integers(letters, size=rng.integers(1, longest + 1)).tolist())
