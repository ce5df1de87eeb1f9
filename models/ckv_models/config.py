"""A model's shape, and how its cache spends bytes."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ckv_kernels.layout import MAX_POOL_SIZE, CodeSpec
from ckv_models.click_hold import Hold
from ckv_models.errors import InputError

KINDS = ("sasrec", "hstu")
CLICK_KINDS = ("sim", "eta", "sdim", "twin", "hstu")
MAX_CATEGORIES = 2**15 - 1
MAX_HISTORY = 65_536
_USUAL_WIDE_POOL = 4096  # Also the most that a bundle of format version 1 can have.
MAX_TYPES = 7  # Besides the plain one.
NEWER = (
    *("head", "non_clicks", "context", "history", "visits", "hold"),
    *("windows", "types", "own_new_items", "outputs"),
)
"""Fields that a bundle of format version 1 cannot have."""
_LIMITS = {"items": 2**31 - 1, "width": 4096, "layers": 64, "heads": 64, "window": 65536, "time_buckets": 74}


@dataclass(frozen=True)
class LayerCode:
    keys: CodeSpec
    values: CodeSpec
    shared: bool = False  # K stores nothing: V's code indexes K's pool too.
    router: str = "nearest"  # Or "linear", the paper's.

    def __post_init__(self) -> None:
        if type(self.shared) is not bool or (self.shared and self.keys != self.values):
            raise ValueError("shared must be true or false, and needs the same code for keys and values")
        if self.router not in ("nearest", "linear"):
            raise ValueError(f"router must be nearest or linear, not {self.router!r}")
        if self.router == "linear" and (self.keys.stages, self.values.stages) != (1, 1):
            raise ValueError("a linear router needs codes of one stage")

    @property
    def key_bytes(self) -> int:
        return 0 if self.shared else self.keys.nbytes

    @property
    def nbytes(self) -> int:
        return self.key_bytes + self.values.nbytes

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "LayerCode":
        if fields == asdict(BY_ID):
            return BY_ID
        specs: dict[str, Any] = {
            side: CodeSpec(**spec) for side, spec in fields.items() if side in ("keys", "values")
        }
        return cls(**fields | specs)


class _NoCode(CodeSpec):
    def __post_init__(self) -> None:
        """Unlike any other code, it has no bytes."""


BY_ID = LayerCode(_NoCode(stages=0), _NoCode(stages=0), shared=True)
"""For a first layer whose keys and values are computed from the events' numbers, which the cache keeps."""


# Each list runs from the code we prefer to the smallest that a tight budget may fall back on.
_CODES = {
    "default": (
        LayerCode(CodeSpec(stages=1, private=1), CodeSpec(stages=2)),
        LayerCode(CodeSpec(stages=2, private=1), CodeSpec(stages=2, private=1), shared=True),
        LayerCode(CodeSpec(stages=2), CodeSpec(stages=2), shared=True),
    ),
    "paper": (LayerCode(CodeSpec(stages=1, private=1), CodeSpec(stages=1, private=1)),),
}
_ABOVE_IDS = tuple(
    LayerCode(spec, spec, shared=True)
    for spec in (CodeSpec(4, private=2), CodeSpec(3, private=1), CodeSpec(2))
)
_CLICK_CODES = (
    LayerCode(CodeSpec(stages=3, private=1), CodeSpec(stages=3, private=1), shared=True),
    *_CODES["default"][1:],
)


@dataclass(frozen=True)
class ClickConfig:
    categories: int = 0
    hard_search: bool = False  # SIM's, by category.
    search_k: int = 32  # The events that a search passes on to attention.

    def __post_init__(self) -> None:
        if type(self.categories) is not int or not 0 <= self.categories <= MAX_CATEGORIES:
            raise InputError(f"there may be up to {MAX_CATEGORIES:,} categories, not {self.categories!r}")
        if type(self.search_k) is not int or self.search_k < 1:
            raise InputError(f"search_k must be a whole number above zero, not {self.search_k!r}")


@dataclass(frozen=True)
class ModelConfig:
    items: int
    kind: str = "sasrec"
    width: int = 128
    layers: int = 2
    heads: int = 2
    window: int = 200
    time_buckets: int = 1  # HSTU only. Longer gaps share the last bucket; 1 ignores time.
    codes: tuple[LayerCode, ...] | None = None  # One per layer, or None for a full fp16 cache.
    click: ClickConfig | None = None  # None predicts the next item.
    head: str | None = None  # A name in `HEADS`. None is the task's usual one.
    non_clicks: bool | None = None  # Whether a click model's history holds impressions that were passed over.
    context: tuple[tuple[str, str], ...] | None = None  # Each (column, value) that a click model knows.
    history: int | None = None  # The newest events that the head reads. They may reach far past the window.
    visits: bool | None = None  # Whether events at one time are a set, encoded in the order of their ids.
    hold: Hold | None = None  # For a click model that lets a user's level move only now and then.
    windows: tuple[int, ...] | None = None  # Each layer's, if they differ. `window` is the longest.
    types: tuple[str, ...] | None = None  # The event types that are inputs, in lower case. Others are plain.
    own_new_items: bool | None = None  # Whether the head reads events on items that the encoder skips.
    outputs: int | None = None  # The items that a refresh scores: the encoder's, and then newer ones.

    def __post_init__(self) -> None:
        if self.kind not in (kinds := CLICK_KINDS if self.click else KINDS):
            raise InputError(f"model must be one of {', '.join(kinds)}, not {self.kind!r}")
        for name, limit in _LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= limit:
                raise InputError(f"{name} must be a whole number from 1 to {limit}, not {value!r}")
        if self.history is not None and (
            type(self.history) is not int or not 1 <= self.history <= MAX_HISTORY
        ):
            raise InputError(f"history must be a whole number up to {MAX_HISTORY}, not {self.history!r}")
        if self.width % self.heads:
            raise InputError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.codes is not None and len(self.codes) != self.layers:
            raise InputError(f"{len(self.codes)} codes were given for {self.layers} layers")
        if any(max(code.keys.private, code.values.private) > self.kv_width for code in self.codes or ()):
            raise InputError(f"a code cannot have more private values than the width ({self.kv_width})")
        if BY_ID in (self.codes or ())[bool(self.non_clicks) :]:
            raise InputError("only the first layer of a click model that counts non-clicks can have no code")
        if self.windows and (
            len(self.windows) != self.layers
            or any(type(window) is not int or window < 1 for window in self.windows)
            or max(self.windows) != self.window
        ):
            raise InputError(
                f"windows needs a whole number for each of the {self.layers} layers, "
                f"of which the largest is the window ({self.window}), not {list(self.windows)}"
            )
        if self.types and not len(self.types) == len(set(map(str, self.types))) <= MAX_TYPES:
            raise InputError(f"a model may have up to {MAX_TYPES} distinct event types, not {self.types}")
        if self.outputs is not None and (type(self.outputs) is not int or self.outputs < self.items):
            raise InputError(f"outputs must be a whole number of at least the items, not {self.outputs!r}")
        if self.own_new_items and not self.history:
            raise InputError("own_new_items needs a history head")
        if self.click:
            self._check_click(self.click)

    def _check_click(self, click: ClickConfig) -> None:
        if self.kind != "hstu" and self.layers != 1:
            raise InputError(f"{self.kind} has one layer, so layers cannot be {self.layers}")
        if self.kind == "sdim" and self.width % 2:
            raise InputError(f"sdim needs an even width, not {self.width}")
        if self.hold and max(self.hold.items) >= self.items:
            raise InputError("a hold names an item that the model lacks")
        if click.hard_search and self.kind != "sim":
            raise InputError(f"only sim has a hard search, and the model is {self.kind}")
        if self.windows or self.types or self.outputs:
            raise InputError("a click model cannot have windows, event types or outputs of its own")
        if self.time_buckets > 1 or any(code.router != "nearest" for code in self.codes or ()):
            raise InputError("a click model cannot have a time bias or a linear router")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ModelConfig":
        codes = fields["codes"] and tuple(LayerCode.from_dict(code) for code in fields["codes"])
        click = ClickConfig(**fields["click"]) if fields.get("click") else None
        context = tuple((str(column), str(value)) for column, value in fields.get("context", ())) or None
        lists = {name: tuple(fields[name]) for name in ("windows", "types") if fields.get(name)}
        hold = Hold.from_dict(fields["hold"]) if fields.get("hold") else None
        return cls(**{**fields, **lists, "codes": codes, "click": click, "context": context, "hold": hold})

    def of_layer(self, layer: int) -> "ModelConfig":
        """As that layer sees it: `window` is its own."""
        return replace(self, window=self.windows[layer], windows=None) if self.windows else self

    def without_head(self) -> "ModelConfig":
        return replace(self, head=None, history=None, own_new_items=None)

    @property
    def suits_first_release(self) -> bool:
        pools = (spec.pool_size for code in self.codes or () for spec in (code.keys, code.values))
        return not self.to_dict().keys() & NEWER and max(pools, default=0) <= _USUAL_WIDE_POOL

    def to_dict(self) -> dict[str, Any]:
        """Leaves out the unset fields that the first release lacks, so that it can read the rest."""
        return {name: value for name, value in asdict(self).items() if value is not None or name not in NEWER}

    @property
    def head_name(self) -> str:
        return self.head or ("click" if self.click else "dot")

    @property
    def task(self) -> str:
        return "click" if self.click else "next-item"

    @property
    def output_items(self) -> int:
        return self.outputs or self.items

    @property
    def type_count(self) -> int:
        """An event's number is `type × items + item`, and type 0 is the plain one."""
        return 1 + len(self.types or ())

    @property
    def event_numbers(self) -> int:
        """A model that reads non-clicks has three outcomes in place of types."""
        return self.items * (3 if self.non_clicks else self.type_count)

    @property
    def kv_width(self) -> int:
        """Of a key or a value. SDIM caches one vector for each event, and its halves take their places."""
        return self.width // 2 if self.kind == "sdim" else self.width

    @property
    def category_bytes(self) -> int:
        """Kept for each event beside its keys and values, unless its number tells its category."""
        if self.non_clicks or not (self.click and self.click.hard_search):
            return 0
        return 1 if self.click.categories < 256 else 2

    @property
    def number_bytes(self) -> int:
        """Kept for each event too: its item, and which of three outcomes it had."""
        return 0 if not self.non_clicks else 2 if 3 * self.items <= 2**16 else 4

    @property
    def context_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(column for column, _ in self.context or ()))

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def uses_time(self) -> bool:
        return self.kind == "hstu" and self.time_buckets > 1

    @property
    def receptive_field(self) -> int:
        """How many of the newest events can affect a recommendation."""
        return self.reach_above(-1) + 1

    def reach_above(self, layer: int) -> int:
        """How many earlier events the later layers need this one's output for."""
        return sum(window - 1 for window in (self.windows or (self.window,) * self.layers)[layer + 1 :])

    @property
    def full_kv_bytes_per_event(self) -> int:
        return self.layers * 2 * self.kv_width * 2

    @property
    def kv_bytes_per_event(self) -> int:
        codes = self.full_kv_bytes_per_event if self.codes is None else sum(c.nbytes for c in self.codes)
        return codes + self.category_bytes + self.number_bytes


def choose_codes(config: ModelConfig, name: str, budget: float | None = None) -> tuple[LayerCode, ...]:
    """The named code for each layer, shrunk if needed to `budget`, a share of the fp16 cache."""
    if name not in _CODES:
        raise InputError(f"code must be one of {', '.join(_CODES)}, not {name!r}")
    by_id = config.non_clicks and name == "default"
    codes = _ABOVE_IDS if by_id else _CLICK_CODES if config.click and name == "default" else _CODES[name]
    for code in codes:
        chosen = (BY_ID if by_id else code, *(code,) * (config.layers - 1))
        share = replace(config, codes=chosen).kv_bytes_per_event / config.full_kv_bytes_per_event
        # Categories and a narrower cache come out of the code, so that every model's usual share is the same.
        if config.click and share > 1 / config.width and code is not codes[-1]:
            continue
        if budget is None or share <= budget:
            wide = name == "default" and _suits_wide_first_layer(config)
            return (_wide_first_layer(config, code.shared), *chosen[1:]) if wide else chosen
    raise InputError(
        f"a budget of {budget:g} is too small: at width {config.width} the smallest {name} code "
        f"takes {share:.5g} of the full cache"
    )


def _suits_wide_first_layer(config: ModelConfig) -> bool:
    """A wide pool is gathered from, which is cheap only for a short window and one query."""
    return not config.click and config.layers > 1 and config.items > 256 and config.of_layer(0).window <= 512


def _wide_first_layer(config: ModelConfig, shared: bool) -> LayerCode:
    """Most of the loss from compression is in the first layer, whose K and V depend on the item alone.

    There, the same four bytes buy most as one index each, into pools with a row for every item if all fit.
    """
    spec = CodeSpec(stages=1, pool_size=config.items if config.items <= MAX_POOL_SIZE else _USUAL_WIDE_POOL)
    return LayerCode(spec, spec, shared)
