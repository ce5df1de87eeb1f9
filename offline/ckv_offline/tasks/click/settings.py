"""A click model's training settings: those of a next-item model that apply, with their own defaults."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from ckv_models.bundle import Bundle
from ckv_models.config import BY_ID, ClickConfig, LayerCode, ModelConfig
from ckv_models.errors import InputError
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings, read_config

_AS_FOR_NEXT_ITEM = (
    *("kv", "width", "layers", "heads", "window", "seed", "holdout_users", "until", "include_seen"),
    *("budget", "codes", "methods", "keep_outliers", "retire_days"),
)


@dataclass(frozen=True)
class ClickSettings(Settings):
    """A field with no docstring means what it does in `Settings`."""

    task: str = "click"
    model: str = "twin"
    search: str = "soft"
    """SIM's search. Or `"hard"`."""
    search_k: int = 32
    """Events that a search picks."""
    non_clicks: bool | None = None
    """Whether they enter histories. By default, if the budget allows."""
    hold_level: bool | None = None
    """Whether a user's level moves only once a period. Chosen on validation."""

    split: str = "time"
    epochs: int = 10
    patience: int = 2
    epoch_impressions: int | None = None
    """Makes each epoch a sample of this many."""
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    dropout: float = 0.1
    batch_events: int = 2048

    code: str = "default"
    distill_epochs: int = 1
    distill_learning_rate: float = 3e-4
    distill_dropout: float = 0.0
    teacher_weight: float = 1.0
    commitment: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in (("split", ["time"]), ("search", ["soft", "hard"])):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"a click model's {name} must be {' or '.join(choices)}, not {value!r}")
        for setting in fields(self):
            if setting.name not in _APPLYING and getattr(self, setting.name) != setting.default:
                raise InputError(f"{setting.name} does not apply to a click model")
        if replace(self.methods, category_dropout=0.0) != Methods():
            raise InputError("of the [methods], only category_dropout applies to a click model")

    @classmethod
    def load(cls, file: Path | None = None, parent: Bundle | None = None, **flags: Any) -> Self:
        """Non-clicks that only `parent` asks for may give way to a budget, as the default ones do."""
        settings = super().load(file, parent, **flags)
        asked = flags.get("non_clicks") or "non_clicks" in read_config(file)
        return replace(settings, non_clicks=None) if settings.non_clicks and not asked else settings

    @classmethod
    def shape_of(cls, config: ModelConfig) -> dict[str, Any]:
        assert config.click
        search = "hard" if config.click.hard_search else "soft"
        own = {"search": search, "search_k": config.click.search_k, "non_clicks": bool(config.non_clicks)}
        return super().shape_of(config) | own

    @classmethod
    def recorded(cls, record: dict[str, Any]) -> "ClickSettings":
        return cls(**dict[str, Any](record, methods=Methods(**record["methods"])))

    def record(self) -> dict[str, Any]:
        chosen = {name: value for name, value in asdict(self).items() if name in _APPLYING}
        return chosen | {"methods": {"category_dropout": self.methods.category_dropout}}

    def model_config(self, items: int, time_buckets: int = 1) -> ModelConfig:
        return self.click_config(items, categories=0)

    def click_config(self, items: int, categories: int, *, warm: bool = False) -> ModelConfig:
        """A `warm` start gives up its first layer's code before the non-clicks that its weights know."""
        click = ClickConfig(categories, self.search == "hard", self.search_k)
        layers = self.layers if self.model == "hstu" else 1
        shape = items, self.model, self.width, layers, self.heads, self.window
        config = ModelConfig(*shape, click=click, non_clicks=self.non_clicks is not False or None)
        if self.non_clicks is None and self.budget is not None:
            try:
                (self.layer_codes if warm else self._asked_codes)(config)
            except InputError:  # The budget may still hold a code without the events' numbers.
                return replace(config, non_clicks=None)
        return config

    def layer_codes(self, config: ModelConfig) -> tuple[LayerCode, ...]:
        """If the budget holds the codes but not the events' numbers too, those replace the first layer's."""
        try:
            return self._asked_codes(config)
        except InputError:
            if not config.non_clicks:
                raise
            above = self._asked_codes(replace(config, non_clicks=None))[1:]
            return self._within_budget(config, (BY_ID, *above))

    def _asked_codes(self, config: ModelConfig) -> tuple[LayerCode, ...]:
        return self._within_budget(config, super().layer_codes(config))

    def _within_budget(self, config: ModelConfig, codes: tuple[LayerCode, ...]) -> tuple[LayerCode, ...]:
        share = replace(config, codes=codes).kv_bytes_per_event / config.full_kv_bytes_per_event
        if self.budget is not None and share > self.budget:
            raise InputError(
                f"these codes and what is kept beside them take {share:.5g} of the full cache, "
                f"over the budget of {self.budget:g}"
            )
        return codes


_APPLYING = {*_AS_FOR_NEXT_ITEM, *ClickSettings.__annotations__}
