"""Fitting the content model to a trained one, whose own scores stay as they are.

A ridge regression estimates an item's output weights from its features. For the blend, each item has the
estimate of a regression that never saw it.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray

from ckv_models.bundle import Bundle
from ckv_models.content import (
    BLEND,
    OTHER,
    ContentModel,
    Described,
    Vocabulary,
    term_keys,
    unit_vectors,
    with_rows,
)
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.data.splits import split_of
from ckv_offline.tasks.next_item.content_blend import fit_blend
from ckv_offline.tasks.next_item.methods.taxonomy import fit_taxonomy
from ckv_store.events import ItemUpdate

log = logging.getLogger(__name__)

_TERMS, _DIRECTIONS = 1 << 16, 128
_REGRESSED_ITEMS, _FOLDS, _RIDGE, _ITERATIONS = 100_000, 5, 2.0, 20


@torch.no_grad()
def with_content_model(bundle: Bundle, histories: Histories, taxonomy: bool | None = None) -> Bundle:
    """From the log's catalogue, and the features that the bundle inherited.

    It fits a taxonomy if any step of the bundle's training asked for one, unless `taxonomy` says otherwise.
    """
    if taxonomy is None:
        steps = (step.get("settings", {}) for step in bundle.training.values() if isinstance(step, dict))
        taxonomy = any(settings.get("methods", {}).get("taxonomy") for settings in steps)
    if not (histories.catalogue or bundle.content):
        if taxonomy:
            log.warning("warning: methods.taxonomy does nothing without --items")
        return bundle
    vocabulary, known = _features(bundle, histories.catalogue, taxonomy)
    if taxonomy and not vocabulary.taxonomy:
        log.warning(
            "warning: methods.taxonomy does nothing without --items that have tags such as home/kitchen"
        )
    trained, counts = bundle.model.output_head.item_vectors.cpu(), bundle.popularity.numpy()
    features, rng = _matrix(vocabulary, known), np.random.default_rng(0)
    trust = np.log1p(counts) * (np.argsort(np.argsort(-counts, kind="stable")) < _REGRESSED_ITEMS)
    trust = (trust / trust[trust > 0].mean()).astype(np.float32)
    mean = torch.from_numpy(trust / trust.sum()) @ trained
    offsets, fold, estimates = (
        (trained - mean).numpy(),
        rng.integers(_FOLDS, size=len(counts)),
        trained.clone(),
    )
    for number in range(_FOLDS):
        unseen = features[fold == number] @ _ridge(features, offsets, trust * (fold != number))
        estimates[fold == number] = mean + torch.from_numpy(unseen)
    outputs = torch.from_numpy(_ridge(features, offsets, trust)).split(
        [len(vocabulary.keys), known.vectors.shape[1]]
    )
    error = (estimates - trained).square().sum(1).mean()
    content = ContentModel(vocabulary, known, outputs[0], outputs[1], mean, error, torch.zeros(BLEND))
    cases = split_of(bundle, histories, whole=True).validation
    explained = 1 - float(error) / float(np.square(offsets).sum(1).mean())
    log.info(f"train: tags, titles and vectors explain {max(explained, 0):.0%} of the items' weights")
    blend = fit_blend(bundle, content, content.candidates(known)._replace(outputs=estimates), cases)
    return replace(bundle, content=replace(content, blend=blend))


def _features(
    bundle: Bundle, catalogue: Sequence[ItemUpdate], taxonomy: bool
) -> tuple[Vocabulary, Described]:
    """A catalogue that describes fewer items than the bundle did only adds to what the bundle has."""
    by_id = {item.item_id: item for item in catalogue if _is_described(item)}
    items = [by_id.get(item_id) or ItemUpdate(item_id) for item_id in bundle.item_ids]
    listed, old = torch.tensor([item_id in by_id for item_id in bundle.item_ids]), bundle.content
    if not old or listed.sum() >= (old.known.terms.any(1) | old.known.vectors.any(1)).sum():
        vocabulary, weights = _vocabulary(items), bundle.model.output_head.item_vectors.cpu()
        if taxonomy:
            vocabulary = replace(vocabulary, taxonomy=fit_taxonomy([i.tags or () for i in items], weights))
        return vocabulary, vocabulary.describe(items)
    old.check_vectors(catalogue)
    pairs = zip(old.known, old.vocabulary.describe(items), strict=True)
    rows = listed.nonzero()[:, 0]
    return old.vocabulary, Described(*(with_rows(kept, len(items), rows, new[rows]) for kept, new in pairs))


def _is_described(item: ItemUpdate) -> bool:
    return bool(item.tags or item.title or item.vector)


def _vocabulary(items: list[ItemUpdate]) -> Vocabulary:
    counts = Counter(key for item in items for key in term_keys(item))
    kept = sorted(
        key for key, _ in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[: _TERMS - 2]
    )
    idf = [0.0, *(np.log((1 + len(items)) / (1 + counts[key])) + 1 for key in (OTHER, *kept))]
    centre, directions = torch.zeros(0), torch.zeros(0, 0)
    if packed := [item.vector for item in items if item.vector]:
        sample = unit_vectors(packed[:: 1 + len(packed) // 20_000])
        centre = sample.mean(0)
        directions = torch.linalg.eigh((sample - centre).T @ (sample - centre)).eigenvectors[:, -_DIRECTIONS:]
    return Vocabulary(torch.tensor([0.0, OTHER, *kept]), torch.tensor(idf).float(), centre, directions)


def check_catalogue(histories: Histories) -> None:
    """Before training, which it would otherwise fail after."""
    wanted = set(histories.item_ids)
    described = sum(i.item_id in wanted and _is_described(i) for i in histories.catalogue)
    if not described:
        raise InputError(
            "--items gives none of the log's items a tag, a title or a vector; the log's ids are like "
            f"{histories.item_ids[0]!r}, and the file's like {histories.catalogue[0].item_id!r}"
        )
    log.info(f"--items describes {described:,} of the log's {len(wanted):,} items")


def _matrix(vocabulary: Vocabulary, items: Described) -> scipy.sparse.csr_array:
    rows = np.arange(len(items.terms)).repeat(items.terms.shape[1])
    values = vocabulary.weights(items.terms).flatten().numpy()
    terms = scipy.sparse.csr_array(
        (values, (rows, items.terms.flatten().numpy())), (len(items.terms), len(vocabulary.keys))
    )
    terms.eliminate_zeros()
    return scipy.sparse.hstack((terms, scipy.sparse.csr_array(items.vectors.numpy())), "csr", np.float32)


def _ridge(features: scipy.sparse.csr_array, targets: NDArray, trust: NDArray) -> NDArray[np.float32]:
    """By conjugate gradients, for all the columns at once."""
    features, weighted = features[trust > 0], (features.T * trust).tocsr()[:, trust > 0]
    residual = weighted @ targets[trust > 0]
    solution, direction, size = np.zeros_like(residual), residual, np.square(residual).sum(0)
    for _ in range(_ITERATIONS):
        moved = weighted @ (features @ direction) + _RIDGE * direction
        step = size / ((direction * moved).sum(0) + 1e-30)
        solution, residual = solution + step * direction, residual - step * moved
        size, before = np.square(residual).sum(0), size
        direction = residual + size / (before + 1e-30) * direction
    return solution.astype(np.float32)
