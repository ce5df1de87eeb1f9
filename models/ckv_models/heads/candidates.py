"""A click model has no user vector: each candidate attends to the window, in `ClickModel.predict`."""

from ckv_models.heads.base import OutputHead


class CandidateHead(OutputHead):
    attends = True
