"""The ways to score items, by the name that a model's config gives."""

from ckv_models.heads.base import OutputHead
from ckv_models.heads.candidates import CandidateHead
from ckv_models.heads.dot_product import DotProductHead
from ckv_models.heads.history import HistoryHead

HEADS: dict[str, type[OutputHead]] = {
    "dot": DotProductHead,
    "history": HistoryHead,
    "click": CandidateHead,
}
