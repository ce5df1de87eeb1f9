"""An item's score is its vector times the user's."""

from torch import Tensor

from ckv_models.heads.base import OutputHead, Trails


class DotProductHead(OutputHead):
    def scores(self, users: Tensor, trails: Trails = ()) -> Tensor:
        return users @ self.item_vectors.T
