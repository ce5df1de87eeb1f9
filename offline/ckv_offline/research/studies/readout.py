"""How much of a history can be read back from its codes."""

import numpy as np
import torch
from torch import Tensor

from ckv_offline.metrics.intervals import event_mean
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Bars, Finding, NoChange, spread
from ckv_offline.research.studies.sampling.trace import Slot

QUESTION = "What do the codes reveal?"

_CATALOGUE = 50_000  # The most popular items that the reader tries.


def run(context: StudyContext) -> Finding:
    known, test = context.compressed_held, context.compressed_scoring
    popularity, generator = context.bundle.popularity, torch.Generator().manual_seed(context.seed)
    figures, control = {}, {}
    for layer in range(context.config.layers):
        slots = Slot(layer, "key"), Slot(layer, "value")
        items, weights, codes = known.item, torch.ones(len(known.item)), [known.codes(slot) for slot in slots]
        if layer == 0:  # Whoever has the bundle can encode the catalogue, and needs no example.
            items = popularity.argsort(descending=True, stable=True)[:_CATALOGUE]
            weights = popularity[items] + 1
            exact = [context.compressed.first_layer(part) for part in items.split(1024)]
            codes = [torch.cat([slot.encode(context.compressed, *pair) for pair in exact]) for slot in slots]
        seen, asked = (
            _symbols(context, slots, codes),
            _symbols(context, slots, [test.codes(slot) for slot in slots]),
        )
        hits = {name: read_items(seen[name], items, weights, asked[name]) == test.item for name in seen}
        shuffled = asked["whole code"][torch.randperm(len(test.item), generator=generator)]
        guessed = read_items(seen["whole code"], items, weights, shuffled) == test.item
        figures[f"layer {layer + 1}"] = {name: float(hit.float().mean()) for name, hit in hits.items()}
        control[f"layer {layer + 1}"] = {
            "whole code": event_mean(hits["whole code"], test.user),
            "shuffled_codes": float(guessed.float().mean()),
        }
    guess = float((test.item == popularity.argmax()).float().mean())
    most, *above = (max(found.values()) for found in figures.values())
    statement = (
        f"Anyone with the bundle can read the item from the first layer's code for {most:.0%} of events, "
        f"where guessing the most popular item gets {guess:.1%}."
    )
    deeper = f"Higher layers give away {spread(above)} to a table of examples, and a" if above else "A"
    return Finding(
        (statement, f"{deeper} reader that fails never proves that a better one would."),
        {"accuracy": figures},
        {**control, "most_popular_guess": guess},
        Bars.of(
            "share of items read correctly",
            {name: {**found, "guess": guess} for name, found in figures.items()},
            {name: name for name in (*seen, "guess")},
        ),
        NoChange("No setting hides the items, so guard and delete codes as you do the events."),
        verdict=f"Codes are personal data. {statement}",
    )


def read_items(seen: Tensor, items: Tensor, weights: Tensor, asked: Tensor) -> Tensor:
    """For each asked row, the weightiest item among the seen rows that share its longest prefix."""
    group = torch.zeros(len(seen) + len(asked), dtype=torch.long)
    guesses, base = torch.zeros(len(asked), dtype=torch.long), int(items.max()) + 1
    for column in (group, *torch.cat((seen, asked)).T):
        group = (group * (1 << 16) + column - column.min()).unique(return_inverse=True)[1]
        cells, inverse = (group[: len(seen)] * base + items).unique(return_inverse=True)
        ranked = cells[inverse.bincount(weights).argsort(descending=True, stable=True)].numpy()
        groups, first = np.unique(ranked // base, return_index=True)
        table = torch.full((len(group),), -1)
        table[groups] = torch.from_numpy(ranked[first] % base)
        found = table[group[len(seen) :]]
        guesses = found.where(found >= 0, guesses)
    return guesses


def _symbols(context: StudyContext, slots: tuple[Slot, Slot], codes: list[Tensor]) -> dict[str, Tensor]:
    parts = [slot.pool(context.compressed).spec.unpack(code) for slot, code in zip(slots, codes, strict=True)]
    # Both first stages come before either second stage, so that a prefix is the coarse part of the code.
    stages = sorted(
        (stage, side) for side, (indices, _) in enumerate(parts) for stage in range(indices.shape[1])
    )
    indices = torch.cat([parts[0][0][:, :0], *(parts[side][0][:, stage, None] for stage, side in stages)], 1)
    private = torch.cat([values.long() for _, values in parts], 1)
    return {"indices": indices, "private values": private, "whole code": torch.cat((indices, private), 1)}
