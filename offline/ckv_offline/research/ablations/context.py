"""Where the methods run. Each runs once, from a shared start, and its outcome is saved."""

import copy
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckv_models.bundle import Bundle
from ckv_models.config import choose_codes
from ckv_models.pool import Pool
from ckv_models.sequence import SequenceModel
from ckv_offline.data.histories import Cases, Histories, sample_users
from ckv_offline.data.splits import split_of
from ckv_offline.research.artifacts import ArtifactCache, Saved
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.options import StudyOptions
from ckv_offline.tasks.next_item.compression import narrowed, start_student, student_trainer
from ckv_offline.tasks.next_item.ranking import user_vectors
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings

_DISTILLING = (
    *("seed", "weight_decay", "batch_events", "negatives", "teacher_weight", "commitment"),
    *("distill_epochs", "distill_learning_rate", "distill_dropout"),
)
_WATCHED_USERS = 50  # The last epoch is kept, so validation during a run only feeds the log.


@dataclass(frozen=True)
class Outcome:
    model: SequenceModel
    vectors: dict[str, Tensor]  # Its output for each case of "validation" and "test", and its "items".
    facts: dict[str, Any]  # With `cpu_seconds`.
    job: dict[str, Any]  # What it depends on, besides its name, the teacher and the log.


class AblationContext:
    def __init__(
        self, full: Bundle, events: Path, histories: Histories, settings: Settings, users: int, out: Path
    ) -> None:
        self.full, self.events, self.histories, self.settings = full, events.resolve(), histories, settings
        self.artifacts = ArtifactCache(self.events.parent.parent, out, torch.device("cpu"))
        self.split = split_of(full, histories)
        self.cases = {name: _thinned(getattr(self.split, name), users) for name in ("validation", "test")}
        self._identity = {"teacher": full.version, "events": histories.fingerprint(), "users": users}
        self._outcomes: dict[str, Outcome] = {}

    @cached_property
    def teacher(self) -> Outcome:
        return self.outcome("teacher", {}, lambda: (self.full.model, {}))

    @cached_property
    def study(self) -> StudyContext:
        return StudyContext(self.full, self.split.train, StudyOptions(seed=self.settings.seed))

    @cached_property
    def compressed(self) -> Bundle:
        codes = choose_codes(self.full.config, "default")
        return replace(
            self.full, model=start_student(self.full.model, codes, self.split.train, self.settings)
        )

    def start(self, code: str, **methods: Any) -> Outcome:
        """The k-means start."""
        codes, settings = choose_codes(self.full.config, code), self._with(methods)
        return self.outcome(
            _name("start", code, methods),
            {"seed": settings.seed, "codes": [asdict(code) for code in codes]},
            lambda: (start_student(self.full.model, codes, self.split.train, settings), {}),
            self._blank(code),
        )

    def distilled(self, code: str, draw: int = 0, **methods: Any) -> Outcome:
        """`draw` changes the seed of distillation, and not that of the start."""
        settings = replace(self._with(methods), seed=self.settings.seed + draw)
        start, split = self.start(code), replace(self.split, validation=self._watched)

        def run() -> tuple[SequenceModel, dict[str, Any]]:
            student = self._blank(code)
            student.load_state_dict(start.model.state_dict())
            chosen = narrowed(self.full, student, split, settings)
            trainer = student_trainer(self.full, student, chosen, settings, keep_last=True)
            trainer.run(settings.distill_epochs, anneal=True)
            return trainer.best, {
                "event_share": float(chosen.train.lengths.sum() / split.train.lengths.sum())
            }

        job = start.job | {name: getattr(settings, name) for name in _DISTILLING}
        return self.outcome(_name(f"distilled{draw}", code, methods), job, run, self._blank(code))

    def without_private(self, code: str, **methods: Any) -> Outcome:
        whole = self.distilled(code, **methods)
        model = copy.deepcopy(whole.model)
        for pool in model.modules():
            if isinstance(pool, Pool):
                pool.basis.zero_()
        return self.outcome(_name("without-private", code, methods), whole.job, lambda: (model, {}))

    def outcome(
        self,
        name: str,
        job: dict[str, Any],
        run: Callable[[], tuple[SequenceModel, dict[str, Any]]],
        blank: SequenceModel | None = None,
    ) -> Outcome:
        """The weights are saved too, given a `blank` to load them into. If not, the teacher stands in."""
        if name in self._outcomes:
            return self._outcomes[name]

        def measured() -> Saved:
            began = time.process_time()
            model, facts = run()
            facts["cpu_seconds"] = time.process_time() - began
            return (model.state_dict() if blank else {}) | self._outputs(model.eval()), facts

        tensors, facts = self.saved(name, job, measured)
        vectors = {part: tensors.pop(part) for part in (*self.cases, "items")}
        if blank:
            blank.load_state_dict(tensors)
        self._outcomes[name] = Outcome(blank or self.full.model, vectors, facts, job)
        return self._outcomes[name]

    def saved(self, name: str, job: dict[str, Any], run: Callable[[], Saved]) -> Saved:
        return self.artifacts.tensors(name, self._identity | job, run)

    def _outputs(self, model: SequenceModel) -> dict[str, Tensor]:
        vectors = {"items": model.item_vectors.detach().clone()}
        for part, cases in self.cases.items():
            asked = cases.histories.times[cases.targets]
            vectors[part] = user_vectors(model, cases.histories, cases.starts, cases.ends, asked)
        return vectors

    def _with(self, methods: dict[str, Any]) -> Settings:
        return replace(self.settings, methods=Methods(**methods))

    def _blank(self, code: str) -> SequenceModel:
        config = replace(self.full.config, codes=choose_codes(self.full.config, code))
        return SequenceModel(config, self.settings.distill_dropout).eval().requires_grad_(False)

    @cached_property
    def _watched(self) -> Cases:
        return _thinned(self.split.validation, _WATCHED_USERS)


def _thinned(cases: Cases, users: int) -> Cases:
    kept = np.isin(cases.users, sample_users(cases.histories, np.unique(cases.users), users))
    return cases.take(kept)


def _name(kind: str, code: str, methods: dict[str, Any]) -> str:
    return "-".join([kind, code, *(f"{name}={value}" for name, value in sorted(methods.items()))])
