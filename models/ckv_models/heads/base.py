"""What turns a user into scores. Evaluation, `ckv top-k`, explanations and the server all ask it."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ckv_models.config import ModelConfig

Trails = Sequence[NDArray[np.uint32]]
"""Each user's last `config.history` events, or nothing for a head that reads none."""


class OutputHead(nn.Module):
    """Its own parameters are trained and saved with the model's. None of them affects a code."""

    attends: ClassVar[bool] = False  # Whether it reads the window's codes itself, in place of a user vector.

    def __init__(self, config: ModelConfig, embedding: nn.Embedding) -> None:
        super().__init__()
        if config.outputs:  # A refresh trains these, and must leave the inputs as they are.
            embedding = self.untied = nn.Embedding(config.outputs, config.width)
        self._table = (embedding,)  # In a tuple, so that torch does not save the input's weights twice.

    @property
    def item_vectors(self) -> Tensor:
        """[output items, width]"""
        return self._table[0].weight

    def search_vectors(self) -> Tensor:
        """With `search_queries`, the inner products among which an index looks for the best items."""
        return self.item_vectors

    def search_queries(self, users: Tensor) -> Tensor:
        return users

    def fallback(self, popularity: Tensor) -> Tensor:
        """What ranks the items for a user with no history, given each one's training events."""
        return popularity

    def scores(self, users: Tensor, trails: Trails = ()) -> Tensor:
        """[users, output items], from the [users, width] outputs of the model.

        If the trails name later items there are more columns, with −inf for the users who lack them.
        """
        raise NotImplementedError
