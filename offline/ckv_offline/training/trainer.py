"""The optimisation loop that every task shares."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import ClassVar, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ckv_models.errors import InputError
from ckv_models.progress import progress as shown
from ckv_models.sequence import SequenceModel
from ckv_offline.training import processes
from ckv_offline.training.checkpoint import Checkpoint
from ckv_offline.training.muon import Muon
from ckv_offline.training.settings import WEIGHT_DECAY, Settings

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=SequenceModel)
Batch = TypeVar("Batch")
AnyBatch = TypeVar("AnyBatch", covariant=True)

_WARMUP_STEPS = 50
# Attention biases have few parameters that must move far, so they learn faster than the rest.
_BIASES = ("log_slopes", "position_bias", "time_bias")
_BIAS_RATE = 10


@dataclass
class Progress:
    epochs: int = 0
    steps: int = 0
    best_epoch: int = 0
    best_score: float = -1.0
    validation: dict[str, float] = field(default_factory=dict)  # Of the best epoch.


class Batches(Protocol[AnyBatch]):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[AnyBatch]: ...


class Trainer(Generic[Model, Batch]):
    """Trains `model`, and validates a running average of its weights, which is steadier and better.

    The starting weights compete for best too. Each epoch has its own seed, so that a resumed run
    ends with the same weights as one that was never stopped. An objective that is a module has its own
    parameters trained and checkpointed too. `keep_last` is for objectives that give up accuracy on purpose.
    `outputs_only` leaves alone all that a cache depends on. With `muon`, that steps the layers' matrices.

    Several processes take the same steps as one, each with its share of every batch.
    """

    headline: ClassVar[str]  # The validation figure to log.

    def __init__(
        self,
        name: str,
        model: Model,
        objective: Callable[[Model, Batch], Tensor],
        settings: Settings,
        *,
        learning_rate: float,
        keep_last: bool = False,
        outputs_only: bool = False,
        muon: bool = False,
    ) -> None:
        self._name, self._model, self._objective = name, model.requires_grad_(not outputs_only), objective
        for parameter in model.output_parameters().values():
            parameter.requires_grad_()
        self._settings, self._keep_last = settings, keep_last
        self._own = objective if isinstance(objective, nn.Module) else nn.Module()
        trained = nn.ModuleList([model, self._own])
        processes.copy_from_leader(trained.state_dict().values())
        self._average = copy.deepcopy(model).eval().requires_grad_(False)
        self.best = copy.deepcopy(self._average)
        self.progress = Progress()
        decay = WEIGHT_DECAY if settings.weight_decay is None else settings.weight_decay
        matrices = [m.weight for m in model.layers.modules() if isinstance(m, nn.Linear)] if muon else []
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            "adamw": _adamw(trained, set(matrices), learning_rate, decay)
        }
        if muon:
            self._optimizers["muon"] = Muon(matrices, learning_rate, decay)
        self._rates = [group["lr"] for group in self._groups]

    @property
    def _groups(self) -> list[dict]:
        return [group for optimizer in self._optimizers.values() for group in optimizer.param_groups]

    def _batches(self, rng: np.random.Generator) -> Batches[Batch]:
        raise NotImplementedError

    def judge(self, candidate: Model) -> tuple[float, dict[str, float]]:
        """A validation score, above −1 and the higher the better, and the figures to record."""
        raise NotImplementedError

    def _own_share(self, batch: Batch) -> tuple[Batch, float]:
        """This process's part of a batch, and its weight in the batch's loss."""
        return batch, 1 / processes.count()

    def run(self, epochs: int, checkpoint: Checkpoint | None = None, *, anneal: bool = False) -> None:
        """`anneal` lowers the learning rate to zero over the second half of the epochs."""
        checkpoint = checkpoint if processes.leads() else None
        if saved := processes.from_leader(checkpoint.load() if checkpoint else None):
            self._restore(saved[0])
            self.progress = Progress(**saved[1])
            log.info("%s: resuming after epoch %d", self._name, self.progress.epochs)
        else:
            log.info("%s: starts at %s", self._name, self._validate())
        progress = self.progress
        while progress.epochs < epochs and progress.epochs - progress.best_epoch < self._settings.patience:
            began = time.monotonic()
            progress.epochs += 1
            loss = self._train_epoch(epochs if anneal else math.inf)
            validation = self._validate()
            if checkpoint:
                checkpoint.save(self._state(), asdict(progress))
            seconds = time.monotonic() - began
            left = tqdm.format_interval(seconds * (epochs - progress.epochs))
            log.info(
                "%s: epoch %d/%d, loss %.4f, %s, %.0f s, at most %s left",
                *(self._name, progress.epochs, epochs, loss, validation, seconds, left),
            )
        early = "stopped early, " if progress.epochs < epochs else ""
        log.info("%s: %skeeping epoch %d", self._name, early, progress.best_epoch)

    def _train_epoch(self, last_epoch: float) -> float:
        model = self._model.train()
        rng = np.random.default_rng([self._settings.seed, self.progress.epochs])
        torch.manual_seed(int(rng.integers(2**63)) + processes.number())
        epoch, total = self._batches(rng), torch.zeros((), device=model.device)
        title = f"{self._name}: epoch {self.progress.epochs}"
        for number, batch in enumerate(shown(title, epoch) if processes.leads() else epoch):
            share, weight = self._own_share(batch) if processes.count() > 1 else (batch, 1.0)
            if weight:
                loss = self._objective(model, share) * weight
                loss.backward()
                total += loss.detach()
            done = (self.progress.epochs - 1 + number / len(epoch)) / last_epoch
            self._step(min(1.0, 2 * (1 - done)))
        mean = sum(processes.from_all(total.item())) / len(epoch)
        if not math.isfinite(mean):
            raise InputError("training diverged; lower learning_rate in the config file")
        return mean

    @torch.no_grad()
    def _step(self, share: float) -> None:
        self.progress.steps += 1
        for group, rate in zip(self._groups, self._rates, strict=True):
            group["lr"] = rate * share * min(1.0, self.progress.steps / _WARMUP_STEPS)
        processes.sum_gradients([p for group in self._groups for p in group["params"]])
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        for optimizer in self._optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        # This weight makes the average span about the last tenth of the run, however long it is.
        weight = 9 / (self.progress.steps + 9)
        for average, current in zip(self._average.parameters(), self._model.parameters(), strict=True):
            average.lerp_(current, weight)

    def _validate(self) -> str:
        candidate = copy.deepcopy(self._average).round_weights()
        score, figures = processes.from_leader(self.judge(candidate))
        if score > self.progress.best_score or self._keep_last:
            self.progress.best_epoch, self.progress.best_score = self.progress.epochs, score
            self.progress.validation = figures
            self.best = candidate
        return f"validation {self.headline.upper()} {figures[self.headline]:.4f}"

    def _copies(self) -> dict[str, nn.Module]:
        return {"model": self._model, "average": self._average, "best": self.best, "objective": self._own}

    def _state(self) -> dict[str, Tensor]:
        groups = {name: model.state_dict() for name, model in self._copies().items()}
        for name, optimizer in self._optimizers.items():
            groups |= {f"{name}{index}": state for index, state in optimizer.state_dict()["state"].items()}
        return {f"{group}/{key}": tensor for group, state in groups.items() for key, tensor in state.items()}

    def _restore(self, tensors: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            group, key = name.split("/")
            groups.setdefault(group, {})[key] = tensor
        for name, model in self._copies().items():
            model.load_state_dict(groups.pop(name, {}))
        for name, optimizer in self._optimizers.items():
            own = {key.removeprefix(name): moments for key, moments in groups.items()}
            state = {int(index): moments for index, moments in own.items() if index.isdigit()}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def _adamw(
    model: nn.Module, left_out: set[Tensor], learning_rate: float, weight_decay: float
) -> torch.optim.AdamW:
    matrices, biases, rest = [], [], []
    for name, parameter in model.named_parameters():
        if parameter in left_out:
            continue
        if name.endswith(_BIASES):
            biases.append(parameter)
        elif name.endswith("weight") and parameter.ndim == 2:
            matrices.append(parameter)
        elif parameter.numel():
            rest.append(parameter)
    groups: list[dict] = [
        {"params": matrices, "weight_decay": weight_decay},
        {"params": biases, "lr": learning_rate * _BIAS_RATE},
        {"params": rest},
    ]
    return torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
