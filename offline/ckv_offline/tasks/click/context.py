"""The values of the context columns that a model knows, and its rows for a log's."""

import logging

import numpy as np
from numpy.typing import NDArray

from ckv_models.click_model import ClickModel
from ckv_models.errors import InputError
from ckv_offline.data.impressions import Impressions

log = logging.getLogger(__name__)

_MOST_VALUES = 1024  # Of a column, in one training.
_FEWEST_IMPRESSIONS = 10

Vocabulary = tuple[tuple[str, str], ...]


def vocabulary(training: Impressions, inherited: Vocabulary | None) -> Vocabulary | None:
    """Each (column, value) that is common enough to learn from, after those of the model to start from."""
    known = dict.fromkeys(inherited or ())
    for column, (values, numbers) in training.context.items():
        counts = np.bincount(numbers, minlength=len(values)) * np.array([value != "" for value in values])
        common = [
            n for n in np.argsort(-counts, kind="stable")[:_MOST_VALUES] if counts[n] >= _FEWEST_IMPRESSIONS
        ]
        if not common and all(column != name for name, _ in known):
            raise InputError(
                f"--context-cols: no value of {column} has {_FEWEST_IMPRESSIONS} impressions in training; "
                "a context is a label, so put numbers and times into bands"
            )
        known |= dict.fromkeys((column, values[n]) for n in common)
        share = counts[common].sum() / len(training)
        log.info(
            f"train: the context {column} has {len(common):,} usual values, in {share:.1%} of impressions"
        )
    return tuple(known) or None


def context_rows(model: ClickModel, impressions: Impressions) -> NDArray[np.int64]:
    """[impressions, the model's columns]. A column that the log lacks is as if requests left it out."""
    columns = model.config.context_columns
    rows = np.zeros((len(impressions), len(columns)), np.int64)
    for place, column in enumerate(columns):
        if column in impressions.context:
            values, numbers = impressions.context[column]
            rows[:, place] = np.array([model.context_row(column, value) for value in values])[numbers]
    return rows
