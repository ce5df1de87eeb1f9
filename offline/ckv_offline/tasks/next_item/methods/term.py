"""What an optional loss term is given."""

from typing import NamedTuple

from torch import Tensor, nn

from ckv_models.sequence import SequenceModel
from ckv_offline.tasks.next_item.batches import TrainingBatch


class Pass(NamedTuple):
    """One batch's way through the student and the teacher."""

    model: SequenceModel
    batch: TrainingBatch
    attended: list[tuple[Tensor, Tensor]]  # The student's and the teacher's, for each layer.
    output: Tensor  # The student's.


class LossTerm(nn.Module):
    """Called with a `Pass`. Its parameters are trained with the student's, and never enter a bundle."""

    def __init__(self, student: SequenceModel, counts: Tensor) -> None:
        super().__init__()
        self.counts = counts  # Each item's training events.
