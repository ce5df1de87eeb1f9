"""Each pool entry's most telling items."""

from collections import defaultdict

import torch
from torch import Tensor

from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Finding, NoChange, listed, spread

QUESTION = "What does each pool entry stand for?"

_ENTRIES = 256
_ITEMS = 5


def run(context: StudyContext) -> Finding:
    known, test = context.compressed_held, context.compressed_scoring
    figures, listings = {}, {}
    order = torch.randperm(len(test.item), generator=torch.Generator().manual_seed(context.seed))
    for slot in context.slots:
        spec = slot.pool(context.compressed).spec
        if not spec.stages:
            continue
        index, tested = (spec.unpack(trace.codes(slot))[0][:, 0] for trace in (known, test))
        telling, counts = telling_items(index, known.item), index.bincount()
        covered, null = (
            sum(
                item in telling.get(entry, ())
                for entry, item in zip(entries.tolist(), test.item.tolist(), strict=True)
            )
            for entries in (tested, tested[order])
        )
        figures[str(slot)] = {"covered": covered / len(tested), "shuffled": null / len(tested)}
        rows = [
            [
                str(entry),
                f"{counts[entry] / len(index):.2%}",
                *(context.bundle.item_ids[item] for item in telling[entry]),
            ]
            for entry in sorted(telling, key=lambda entry: -int(counts[entry]))[:_ENTRIES]
        ]
        title = f"{slot}: the {len(rows)} most used of {spec.pool_size:,} entries"
        listings[title] = [["Entry", "Events", "Most telling items"], *rows]
    if not figures:
        return Finding.inconclusive("This model has no pool.", "There is nothing to list.")
    itemised = [name for name, f in figures.items() if f["covered"] > max(0.1, 2 * f["shuffled"])]
    return Finding(
        (
            f"An entry's {_ITEMS} most telling items cover {spread(f['covered'] for f in figures.values())} "
            f"of other users' events there, and {spread(f['shuffled'] for f in figures.values())} with "
            "entries shuffled.",
            "An item is telling when it is both common in an entry and more common there than elsewhere.",
        ),
        {name: {"covered": found["covered"]} for name, found in figures.items()},
        {name: {"shuffled": found["shuffled"]} for name, found in figures.items()},
        Bars.of("share of events", figures, {"covered": "telling items", "shuffled": "entries shuffled"}),
        NoChange(
            f"It is for reading: the entries of {listed(itemised)} are groups of items."
            if itemised
            else "It is for reading, and no pool's entries stand for particular items."
        ),
        listings=listings,
    )


def telling_items(index: Tensor, items: Tensor) -> dict[int, list[int]]:
    """Ranked by count times pointwise mutual information, which alone would favour items seen once."""
    base = int(items.max()) + 1
    cells, counts = (index * base + items).unique(return_counts=True)
    entry, item = cells // base, cells % base
    weight = counts * (counts * len(items) / (index.bincount()[entry] * items.bincount()[item])).log()
    order = weight.argsort(descending=True, stable=True)[: int((weight > 1e-6).sum())]
    found = defaultdict(list)
    for row, column in zip(entry[order].tolist(), item[order].tolist(), strict=True):
        found[row].append(column)
    return {row: columns[:_ITEMS] for row, columns in found.items()}
