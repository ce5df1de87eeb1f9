"""What turns a user into scores. Evaluation, `ckv top-k`, explanations and the server all ask it."""

from typing import ClassVar

from torch import Tensor, nn

from ckv_models.config import ModelConfig


class OutputHead(nn.Module):
    """Its own parameters are trained and saved with the model's. None of them affects a code."""

    attends: ClassVar[bool] = False  # Whether it reads the window's codes itself, in place of a user vector.

    def __init__(self, config: ModelConfig, embedding: nn.Embedding) -> None:
        super().__init__()
        self._tied = (embedding,)  # In a tuple, so that torch does not save the input's weights twice.

    @property
    def item_vectors(self) -> Tensor:
        """[items, width]: the output weights."""
        return self._tied[0].weight

    def scores(self, users: Tensor) -> Tensor:
        """[users, items], from the [users, width] outputs of the model."""
        raise NotImplementedError
