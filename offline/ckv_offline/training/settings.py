"""Training settings: the defaults, a TOML file over them, and flags over that."""

import math
import tomllib
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, get_args, get_type_hints

from ckv_models.bundle import Bundle
from ckv_models.config import MAX_HISTORY, LayerCode, ModelConfig, choose_codes
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.data.moments import parse_moment
from ckv_offline.data.splits import HOLDOUT_USERS, is_too_short_to_leave_out
from ckv_offline.training.methods import Methods
from ckv_offline.training.warm_start import inherited_settings

_MAY_BE_ZERO = {
    "seed",
    "history",
    "dropout",
    "distill_dropout",
    "weight_decay",
    "distill_epochs",
    "teacher_weight",
    "commitment",
    "peak_weight",
    "balance_weight",
}
_BELOW_ONE = {"dropout", "distill_dropout"}
_AT_MOST_ONE = {"teacher_weight", "budget"}

WEIGHT_DECAY = 0.05
_SPARSE_ITEMS, _SPARSE_EVENTS_PER_ITEM = 2000, 25


@dataclass(frozen=True)
class Settings:
    """docs/reference/settings.md is generated from the fields and their docstrings."""

    task: str = "next-item"
    """Or `"click"`, which sim, eta, sdim and twin imply."""
    model: str = "sasrec"
    """Or `"hstu"`, which reads time gaps. For clicks, also sim, eta and sdim."""
    kv: str = "collective"
    """Or `"full"`."""
    width: int = 128
    layers: int = 2
    """Of click models, only HSTU has several."""
    heads: int = 2
    window: int = 200
    """Events that each layer attends to."""
    windows: list | None = None
    """One for each layer, such as `[2048, 200]`. The cache holds the longest throughout."""
    history: int | None = None
    """Events that the history head reads: 0 for no head, at most 4,096 when chosen from the log."""
    own_new_items: bool | None = None
    """Whether that head may recommend a user's items that the model lacks. From the log."""
    visits: bool | None = None
    """Whether events at one time are a basket. From the log."""
    type_inputs: bool = True
    """Whether the model reads event types."""
    target_types: list | None = None
    """The types to predict. By default, all."""
    refresh: bool = False
    """Set by `--refresh`."""

    seed: int = 0
    """The same seed, log, machine and threads give the same bundle."""
    epochs: int = 40
    """The most epochs of the full model."""
    patience: int = 4
    """Epochs without a gain on validation before stopping."""
    optimizer: str = "muon"
    """For the layers' matrices. Or `"adamw"`, the default from a starting bundle."""
    learning_rate: float = 2e-3
    weight_decay: float | None = None
    """0.05, or 1 on a sparse log: over 2,000 items, with under 25 events each."""
    dropout: float | None = None
    """0.2, or 0.5 on a sparse log."""
    batch_events: int = 4096
    """Events in a step. A small log uses fewer."""
    negatives: int = 1024
    """Sampled items in a step."""
    holdout_users: int = HOLDOUT_USERS
    """The most users held out."""
    split: str | None = None
    """`"leave-one-out"`, or `"time"`: the default with `until`, a starting bundle or very short histories."""
    until: str | None = None
    """Leave out events after this time."""
    include_seen: bool | None = None
    """Whether seen items may be recommended. By default, if over 5% of events are repeats."""
    keep_outliers: bool = False
    """Learn even from users who could sway everyone's results."""
    retire_days: float | None = None
    """Leave out items with no event in this many last days."""

    recipe: str = "distill"
    """Or `"paper"`, which trains the pools from scratch."""
    code: str = "default"
    """Or `"paper"`: an index and a private value each for K and V."""
    budget: float | None = None
    """A ceiling on code bytes, as a share of fp16 K and V."""
    codes: list | None = None
    """One, or one a layer: `[{keys={stages=1,private=1}, values={stages=2,pool_size=256}, shared=false}]`"""
    distill_epochs: int = 2
    distill_learning_rate: float = 1e-3
    distill_dropout: float = 0.1
    teacher_weight: float = 0.7
    """The full model's share of distillation's target."""
    commitment: float = 0.1
    """Weights the loss that keeps vectors near their codes."""
    peak_weight: float = 0.01
    """For the paper's recipe."""
    balance_weight: float = 1.0
    """Likewise."""

    methods: Methods = field(default_factory=Methods)

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(type(self)).items():
            _check(name, getattr(self, name), get_args(hint) or (hint,))
        if self.kv not in ("collective", "full"):
            raise InputError(f"kv must be collective or full, not {self.kv!r}")
        if self.split not in (None, "leave-one-out", "time"):
            raise InputError(f"split must be leave-one-out or time, not {self.split!r}")
        if self.optimizer not in ("muon", "adamw"):
            raise InputError(f"optimizer must be muon or adamw, not {self.optimizer!r}")
        if self.recipe not in ("distill", "paper"):
            raise InputError(f"recipe must be distill or paper, not {self.recipe!r}")
        if self.recipe == "paper" and (self.kv == "full" or self.methods != Methods()):
            raise InputError(
                "the paper's recipe trains its pools from scratch: it has no full cache or [methods]"
            )
        if self.methods.category_dropout and type(self) is Settings:
            raise InputError("methods.category_dropout applies only to a click model")
        if self.until is not None:
            parse_moment(self.until, "until")
        if (self.history or 0) > MAX_HISTORY:
            raise InputError(f"history must be at most {MAX_HISTORY}, not {self.history}")
        if not all(isinstance(name, str) and name for name in self.target_types or ()):
            raise InputError(f"target_types must be a list of names, not {self.target_types!r}")
        if self.seed >= 2**63:
            raise InputError("seed must be below 2^63")

    @classmethod
    def load(cls, file: Path | None = None, parent: Bundle | None = None, **flags: Any) -> Self:
        """A flag that is None was not given. `parent` is the bundle that training starts from."""
        chosen, names = read_config(file), {setting.name for setting in fields(cls)}
        if unknown := chosen.keys() - names:
            raise InputError(f"the config file {file} has an unknown setting: {min(unknown)}")
        if "methods" in chosen:
            chosen["methods"] = Methods.from_table(chosen["methods"])
        chosen |= {name: value for name, value in flags.items() if value is not None}
        if foreign := chosen.keys() - names:
            raise InputError(f"--{min(foreign)} does not apply to the task {cls.task}; name another --task")
        if parent and chosen.get("recipe") == "paper":
            raise InputError("the paper's recipe trains from scratch, so it cannot start from a bundle")
        if chosen.get("refresh") and not parent:
            raise InputError("a refresh needs a bundle; pass --refresh BUNDLE")
        implied: dict[str, Any] = {"split": "time"} if "until" in chosen else {}
        if (windows := chosen.get("windows")) and isinstance(windows, list):
            implied["window"] = max(window if type(window) is int else 1 for window in windows)
        return cls(
            **implied
            | (inherited_settings(parent, cls.shape_of(parent.config), chosen) if parent else {})
            | chosen
        )

    @classmethod
    def shape_of(cls, config: ModelConfig) -> dict[str, Any]:
        """The settings that a model's weights fix."""
        return {"model": config.kind, "windows": config.windows and list(config.windows)} | {
            n: getattr(config, n) for n in ("width", "layers", "heads", "window")
        }

    def record(self) -> dict[str, Any]:
        return asdict(self)

    def suited_to(self, histories: Histories) -> "Settings":
        """Chooses what was not set. Many items with few events each need far more regularisation."""
        counts = histories.item_counts()
        items = int((counts > 0).sum())
        sparse = items > _SPARSE_ITEMS and counts.sum() < _SPARSE_EVENTS_PER_ITEM * items
        dropout, weight_decay = (0.5, 1.0) if sparse else (0.2, WEIGHT_DECAY)
        return replace(
            self,
            split=self.split or ("time" if is_too_short_to_leave_out(histories) else "leave-one-out"),
            dropout=dropout if self.dropout is None else self.dropout,
            weight_decay=weight_decay if self.weight_decay is None else self.weight_decay,
        )

    def model_config(self, items: int, time_buckets: int = 1) -> ModelConfig:
        shape = items, self.model, self.width, self.layers, self.heads, self.window, time_buckets
        return ModelConfig(*shape, windows=tuple(self.windows) if self.windows else None)

    def layer_codes(self, config: ModelConfig) -> tuple[LayerCode, ...]:
        codes = self._layer_codes(config)
        self.methods.check_codes(codes)
        if self.recipe != "paper":
            if any(code.router != "nearest" for code in codes):
                raise InputError('only recipe = "paper" trains a linear router')
            return codes
        if any(code.shared or (code.keys.stages, code.values.stages) != (1, 1) for code in codes):
            raise InputError("the paper's recipe needs separate codes for K and V, of one stage each")
        return tuple(replace(code, router="linear") for code in codes)

    def _layer_codes(self, config: ModelConfig) -> tuple[LayerCode, ...]:
        if self.codes is None:
            return choose_codes(config, "paper" if self.recipe == "paper" else self.code, self.budget)
        try:
            codes = tuple(LayerCode.from_dict(code) for code in self.codes)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"each entry of codes needs valid keys and values tables: {error}") from error
        codes = codes * config.layers if len(codes) == 1 else codes
        share = sum(code.nbytes for code in codes) / config.full_kv_bytes_per_event
        if self.budget is not None and share > self.budget:
            raise InputError(
                f"these codes take {share:.5g} of the full cache, over the budget of {self.budget:g}"
            )
        return codes


def read_config(file: Path | None) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text("utf-8-sig")) if file else {}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the config file {file}: {error}") from error


def _check(name: str, value: Any, types: tuple[type, ...]) -> None:
    if type(value) not in types and not (float in types and type(value) is int):
        raise InputError(f"{name} must be of type {types[0].__name__}, not {value!r}")
    if type(value) not in (int, float):
        return
    if not math.isfinite(value) or value < 0 or (value == 0 and name not in _MAY_BE_ZERO):
        raise InputError(
            f"{name} must be {'zero or more' if name in _MAY_BE_ZERO else 'above zero'}, not {value}"
        )
    if (name in _BELOW_ONE and value >= 1) or (name in _AT_MOST_ONE and value > 1):
        raise InputError(f"{name} must be {'below' if name in _BELOW_ONE else 'at most'} 1, not {value}")
