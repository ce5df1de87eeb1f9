"""Scoring items that training never saw, from their tags, the words of their titles, and their vectors."""

import math
import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ckv_models.errors import InputError
from ckv_models.taxonomy import Taxonomy

MAX_TERMS = 48  # Of one item. The rarest are kept.
HALF_LIVES = (2.0, 40.0)  # In events, of the two profiles of a user's past.
PAST_EVENTS = 200
PRODUCT, LEVEL, CONSTANT = range(3)  # The first of the blend's weights. The rest are of likeness.
BLEND = 3 + 4 * len(HALF_LIVES)
OTHER = 1  # The key, and the place, of every term that the vocabulary lacks. It matches nothing.

_PREFIX = "content."
_KEYS = 1 << 24  # So that float32, which a bundle holds, is exact.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")  # Or one CJK character.


class Item(Protocol):
    @property
    def tags(self) -> Sequence[str] | None: ...
    @property
    def title(self) -> str | None: ...
    @property
    def vector(self) -> bytes | None: ...


class ItemUpdate(Item, Protocol):
    @property
    def item_id(self) -> str: ...


def term_keys(item: Item, beginnings: bool = True) -> set[int]:
    """A hash of each tag and word, and of how the title begins, which is often with the brand."""
    words = _WORD.findall(unicodedata.normalize("NFKC", item.title or "").casefold())
    starts = ("^" + " ".join(words[:count]) for count in (1, 2) if beginnings and len(words) >= count)
    terms = [*words, *starts, *(f" {tag}" for tag in item.tags or ())]
    return {2 + zlib.crc32(term.encode()) % (_KEYS - 2) for term in terms}


class Described(NamedTuple):
    """Some items' features. An item that lacks a kind has zeros."""

    terms: Tensor  # [items, most terms] int32: places in the vocabulary, in which 0 is none.
    vectors: Tensor  # [items, directions], of length 1, and then any point in the taxonomy.

    def take(self, items: Tensor | slice) -> "Described":
        return Described(self.terms[items], self.vectors[items])


class Candidates(NamedTuple):
    """What scoring reads of each new item."""

    terms: Tensor
    weights: Tensor  # Of the terms: TF-IDF, of length 1.
    vectors: Tensor
    outputs: Tensor  # The output weights that training would probably have given it.


@dataclass(frozen=True)
class Vocabulary:
    keys: Tensor  # [terms], rising from 0.
    idf: Tensor
    centre: Tensor  # [length of the items' own vectors], which may be 0.
    directions: Tensor  # [that length, directions]
    taxonomy: Taxonomy | None = None

    def describe(self, items: Sequence[Item]) -> Described:
        """A vector of another length is left out."""
        places, idf = self._places, self.idf.tolist()
        found = [[places.get(key, OTHER) for key in term_keys(item)] for item in items]
        terms = np.zeros((len(items), min(MAX_TERMS, max([1, *map(len, found)]))), np.int32)
        vectors = torch.zeros(len(items), self.directions.shape[1])
        for row, own in enumerate(found):
            own = sorted(own, key=lambda place: (place == OTHER, -idf[place], place))[:MAX_TERMS]
            terms[row, : len(own)] = own
        rows = [n for n, item in enumerate(items) if item.vector and len(item.vector) == 4 * len(self.centre)]
        for first in range(0, len(rows), 4096):
            some = rows[first : first + 4096]
            given = unit_vectors([items[row].vector or b"" for row in some])
            vectors[some] = F.normalize((given - self.centre) @ self.directions, dim=1)
        if self.taxonomy:
            points = [self.taxonomy.place(item.tags or ()) for item in items]
            vectors = torch.cat((vectors, torch.stack(points) if points else self.taxonomy.points[:0]), 1)
        return Described(torch.from_numpy(terms), vectors)

    def weights(self, terms: Tensor) -> Tensor:
        return F.normalize(self.idf[terms], dim=-1)

    @cached_property
    def _places(self) -> dict[int, int]:
        return {key: place for place, key in enumerate(self.keys.long().tolist())}


def with_rows(old: Tensor, count: int, rows: Tensor, new: Tensor) -> Tensor:
    """A copy with `count` rows, of which those are replaced. It is padded with zeros."""
    whole = old.new_zeros(count, max(old.shape[1], new.shape[1]))
    whole[: len(old), : old.shape[1]] = old
    whole[rows] = F.pad(new, (0, whole.shape[1] - new.shape[1]))
    return whole


def unit_vectors(packed: Sequence[bytes]) -> Tensor:
    """In float64 on the way, where no square overflows."""
    values = np.frombuffer(b"".join(packed), "<f4").reshape(len(packed), -1).astype(np.float64)
    return F.normalize(torch.from_numpy(values), dim=1).float()


@dataclass(frozen=True)
class ContentModel:
    """A new item's score is on the scale of the known items' base scores.

    It blends the user's product with the item's estimated output weights, and the item's likeness to the
    user's last few and last few dozen items.
    """

    vocabulary: Vocabulary
    known: Described
    term_outputs: Tensor  # [terms, width]
    vector_outputs: Tensor  # [directions, width]
    mean_output: Tensor  # [width]
    error: Tensor  # The mean squared distance from an estimate to the trained weights.
    blend: Tensor  # [BLEND]

    @property
    def vector_length(self) -> int:
        """0 if it was trained without vectors."""
        return len(self.vocabulary.centre)

    def check_vectors(self, items: Sequence[ItemUpdate]) -> None:
        for item in items if self.vector_length else ():
            if item.vector and (length := len(item.vector) // 4) != self.vector_length:
                raise InputError(
                    f"the vector of item {item.item_id!r} has {length} numbers, "
                    f"and the model's have {self.vector_length}"
                )

    def candidates(self, items: Described) -> Candidates:
        weights = self.vocabulary.weights(items.terms)
        by_terms = F.embedding_bag(items.terms, self.term_outputs, mode="sum", per_sample_weights=weights)
        outputs = self.mean_output + by_terms + items.vectors @ self.vector_outputs
        return Candidates(items.terms, weights, items.vectors, outputs)

    def directions(self, new: Candidates) -> Tensor:
        """For cosines with trained weights. By its own length, an estimate would be like too many items."""
        return new.outputs / (new.outputs.square().sum(1, keepdim=True) + self.error).sqrt().clamp(min=1e-12)

    def scores(self, users: Tensor, pasts: Sequence[NDArray[np.integer]], new: Candidates) -> Tensor:
        """[users, new items]. Each past is the user's newest known items, oldest first."""
        return sum(
            (w * each for w, each in zip(self.blend, self.evidence(users, pasts, new), strict=True)),
            torch.zeros(()),
        )

    def evidence(self, users: Tensor, pasts: Sequence[NDArray[np.integer]], new: Candidates) -> list[Tensor]:
        """What `blend` weighs. Each part is [users, new items], or one column wide."""
        users, sizes = users.float().cpu(), np.array([len(past) for past in pasts])
        owner = np.repeat(np.arange(len(sizes)), sizes)
        lags = torch.from_numpy(np.cumsum(sizes)[owner] - 1 - np.arange(len(owner)))
        owners, own = torch.from_numpy(owner), self.known.take(torch.from_numpy(np.concatenate(pasts)).long())
        weights, places = self.vocabulary.weights(own.terms), own.terms.long() * len(users) + owners[:, None]
        parts = [users @ new.outputs.T, (users @ self.mean_output)[:, None], torch.ones(len(users), 1)]
        for half_life in HALF_LIVES:
            recency = torch.exp(-math.log(2) / half_life * lags)
            recency /= torch.zeros(len(users)).index_add_(0, owners, recency.square()).sqrt()[owners]
            terms = torch.zeros(len(self.term_outputs) * len(users))
            terms.index_add_(0, places.flatten(), (weights * recency[:, None]).flatten())
            vectors = torch.zeros(len(users), own.vectors.shape[1])
            vectors.index_add_(0, owners, own.vectors * recency[:, None])
            profile = terms.view(-1, len(users))
            profile[OTHER] = 0
            by_terms = F.embedding_bag(new.terms, profile, mode="sum", per_sample_weights=new.weights).T
            by_vectors = vectors @ new.vectors.T
            parts += [by_terms, (by_terms + 0.01).sqrt(), by_vectors, by_vectors.clamp(min=0).square()]
        return parts

    def tensors(self) -> dict[str, Tensor]:
        own = {each.name: getattr(self, each.name) for each in fields(self)[2:]}
        found = {each.name: getattr(self.vocabulary, each.name) for each in fields(Vocabulary)[:-1]}
        found |= self.vocabulary.taxonomy.tensors() if self.vocabulary.taxonomy else {}
        return {_PREFIX + name: tensor for name, tensor in (found | self.known._asdict() | own).items()}

    @classmethod
    def take(cls, tensors: dict[str, Tensor], items: int, width: int) -> "ContentModel | None":
        """Removes it from a bundle's tensors, if it is among them."""
        own = {
            name.removeprefix(_PREFIX): tensors.pop(name) for name in [*tensors] if name.startswith(_PREFIX)
        }
        if not own:
            return None
        (terms,), (length, directions) = own["keys"].shape, own["directions"].shape
        shapes = {"keys": (terms,), "idf": (terms,), "centre": (length,), "directions": (length, directions)}
        if "points" in own:
            nodes, dimensions = own["points"].shape
            shapes |= {"nodes": (nodes,), "points": (nodes, dimensions)}
            directions += dimensions
        shapes |= {"terms": (items, own["terms"].shape[-1]), "vectors": (items, directions)}
        shapes |= {"term_outputs": (terms, width), "vector_outputs": (directions, width)}
        shapes |= {"mean_output": (width,), "error": (), "blend": (BLEND,)}
        sound = all(each.dtype == torch.float32 and each.isfinite().all() for each in own.values())
        if {n: each.shape for n, each in own.items()} != shapes or not sound or not own["terms"].numel():
            raise ValueError("the content model has the wrong shape, type or values")
        if not 0 <= own["terms"].min() <= own["terms"].max() < terms:
            raise ValueError("the content model names terms that it lacks")
        taxonomy = Taxonomy(own.pop("nodes"), own.pop("points")) if "points" in own else None
        vocabulary = Vocabulary(
            **{each.name: own.pop(each.name) for each in fields(Vocabulary)[:-1]}, taxonomy=taxonomy
        )
        return cls(vocabulary, Described(own.pop("terms").int(), own.pop("vectors")), **own)
