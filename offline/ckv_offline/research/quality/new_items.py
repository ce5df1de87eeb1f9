"""The cells for new items: a tenth of a catalogue is kept from training, and scored from its titles."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.content import term_keys
from ckv_offline.data.histories import Cases, Histories
from ckv_offline.data.lengths import counting_up
from ckv_offline.data.splits import split_of
from ckv_offline.files.catalogue import read_catalogue
from ckv_offline.metrics.comparison import DEFAULT_MAX_DROP, compare
from ckv_offline.metrics.ranks import metrics
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.quality.cells import Result
from ckv_offline.research.quality.next_item_models import Subject
from ckv_offline.tasks.next_item.content_model import with_content_model
from ckv_offline.tasks.next_item.evaluation import own_cases
from ckv_offline.tasks.next_item.new_items import NewItems, with_new_items
from ckv_offline.tasks.next_item.ranking import Positions, has_known_events, item_scores, ranks_by, ranks_of

_HALF_LIVES = (0.5, 1, 2, 5, 20, 100, np.inf)
_SAMPLED_REPLIES = 2000


def _is_held_out(item_ids: list[str]) -> NDArray[np.bool_]:
    return np.array([zlib.crc32(item_id.encode()) % 10 == 0 for item_id in item_ids])


@dataclass(frozen=True)
class WithoutATenth(Subject):
    def whole_log(self, artifacts: ArtifactCache) -> Histories:
        return super().log(artifacts)

    def log(self, artifacts: ArtifactCache) -> Histories:
        whole = self.whole_log(artifacts)
        return whole.keeping(~_is_held_out(whole.item_ids)[whole.items])[0]


class Matching:
    """The rival: the cosine of TF-IDF vectors, between an item and all of a user's past."""

    def __init__(self, log: Histories, beginnings: bool) -> None:
        by_id = {item.item_id: term_keys(item, beginnings) for item in log.catalogue}
        pairs = [(row, key) for row, item_id in enumerate(log.item_ids) for key in by_id.get(item_id, ())]
        rows, keys = np.array(pairs).T
        _, columns, counts = np.unique(keys, return_inverse=True, return_counts=True)
        values = np.log((1 + len(by_id)) / (1 + counts))[columns] + 1
        values /= np.sqrt(np.bincount(rows, values**2))[rows]
        self._terms = scipy.sparse.csr_array((values, (rows, columns)), (len(log.item_ids), len(counts)))

    def ranks(self, cases: Cases, half_life: float, among: NDArray[np.bool_]) -> Tensor:
        """Among those of the items that are new to the user. The half-life is in visits."""
        log, starts, ends = cases.histories, cases.starts[cases.firsts], cases.ends[cases.firsts]

        def scores(some: slice) -> Tensor:
            sizes = ends[some] - starts[some]
            rows = np.repeat(np.arange(len(sizes)), sizes)
            positions = starts[some][rows] + counting_up(sizes)
            ages = log.visit_numbers(ends[some])[rows] - log.visit_numbers(positions + 1)
            pasts = scipy.sparse.csr_array(
                (0.5 ** (ages / half_life), (rows, log.items[positions])), (len(sizes), self._terms.shape[0])
            )
            found = torch.full((len(sizes), len(among)), -torch.inf)
            found[:, torch.from_numpy(among)] = torch.from_numpy(
                (pasts @ self._terms @ self._terms[among].T).toarray()
            ).float()
            return found

        return ranks_of(scores, cases, False).unseen


def measure(subject: WithoutATenth, artifacts: ArtifactCache) -> Result:
    catalogue = read_catalogue(artifacts.file(subject.data, "items.parquet"))
    training, whole = subject.log(artifacts), subject.whole_log(artifacts)
    bundle = with_content_model(
        subject.compressed(artifacts, "collective"), replace(training, catalogue=catalogue)
    )
    tested = own_cases(bundle, whole)
    kept = ~_is_held_out(whole.item_ids)[tested.histories.items]
    kept[tested.targets] = True  # So a new item has no event before the one to predict.
    log, before = tested.histories.keeping(kept)
    log, new = with_new_items(bundle, replace(log, catalogue=catalogue))
    assert new
    cases, own = Cases(log, tested.users, before[tested.targets]), len(bundle.item_ids)
    cases = cases.take(has_known_events(bundle.model, log, cases.starts, cases.ends))
    is_new = (np.arange(len(log.item_ids)) >= own) & (np.arange(len(log.item_ids)) < own + len(new.item_ids))
    fresh, rest = cases.take(is_new[log.items[cases.targets]]), cases.take(log.items[cases.targets] < own)

    def only_new(scores: Tensor, users: Tensor, log: Histories, starts: Positions, ends: Positions) -> Tensor:
        return new(scores, users, log, starts, ends).masked_fill_(torch.from_numpy(~is_new), -torch.inf)

    seen, validation, rivals = bundle.rules.include_seen, split_of(bundle, training).validation, []
    for matching in (Matching(log, beginnings) for beginnings in (False, True)):
        tuned = _tuned(matching, validation, len(log.item_ids))
        rivals.append((matching.ranks(fresh, tuned, is_new), tuned))
    # The rival gets whichever terms suit the test better.
    matched, half_life = max(rivals, key=lambda rival: metrics(rival[0], 10, fresh.groups)["ndcg@10"])
    among_new = {"model": ranks_by(bundle.model, fresh, False, added=only_new).unseen, "matching": matched}
    on_the_rest = {
        name: ranks_by(bundle.model, rest, seen, added=a).served
        for name, a in (("with", new), ("without", None))
    }
    return {
        "new_items": len(new.item_ids),
        "items": own + len(new.item_ids),
        "half_life": None if np.isinf(half_life) else half_life,
        "among_new": _compared(among_new, fresh),
        "among_all": metrics(ranks_by(bundle.model, fresh, seen, added=new).served, 10, fresh.groups),
        "rest": _compared(on_the_rest, rest),
        "share_of_replies": _share_of_replies(bundle, cases, new, is_new),
    }


def _tuned(matching: Matching, validation: Cases, items: int) -> float:
    """A tenth of the known items play the new ones."""
    among = (np.arange(items) % 10 == 0) & (np.arange(items) < len(validation.histories.item_ids))
    cases = validation.take(among[validation.histories.items[validation.targets]])
    return max(
        _HALF_LIVES, key=lambda each: metrics(matching.ranks(cases, each, among), 10, cases.groups)["ndcg@10"]
    )


def _compared(ranks: dict[str, Tensor], cases: Cases) -> Result:
    ours, theirs = ranks.values()
    found = compare(ours, theirs, cases.users[cases.firsts], 10, DEFAULT_MAX_DROP, cases.groups)
    figures = {name: metrics(each, 10, cases.groups) for name, each in ranks.items()}
    return {
        "cases": len(cases.firsts),
        **figures,
        **{key: found[key] for key in ("difference", "interval_95")},
    }


def _share_of_replies(bundle: Bundle, cases: Cases, new: NewItems, is_new: NDArray[np.bool_]) -> float:
    """Of the top ten that are new to the user, for some of the users."""
    log, hits = cases.histories, []
    firsts = cases.firsts[:: 1 + len(cases.firsts) // _SAMPLED_REPLIES]
    for some in np.array_split(firsts, 1 + len(firsts) // 256):
        spans = cases.starts[some], cases.ends[some]
        scores = item_scores(bundle.model, log, *spans, log.times[cases.targets[some]], new)
        for row, span in enumerate(map(slice, *spans)):
            scores[row, log.items[span]] = -torch.inf
        hits.append(is_new[scores.topk(10).indices.cpu()])
    return float(np.concatenate(hits).mean())
