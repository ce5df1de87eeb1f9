"""A model's shape, and how its cache spends bytes."""

from dataclasses import dataclass
from typing import Any

from ckv_kernels.layout import MAX_POOL_SIZE, CodeSpec
from ckv_models.errors import InputError

KINDS = ("sasrec", "hstu")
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
        specs = {side: CodeSpec(**spec) for side, spec in fields.items() if side in ("keys", "values")}
        return cls(**fields | specs)


# Each list runs from the code we prefer to the smallest that a tight budget may fall back on.
_CODES = {
    "default": (
        LayerCode(CodeSpec(stages=1, private=1), CodeSpec(stages=2)),
        LayerCode(CodeSpec(stages=1), CodeSpec(stages=2)),
        LayerCode(CodeSpec(stages=1), CodeSpec(stages=1)),
    ),
    "paper": (LayerCode(CodeSpec(stages=1, private=1), CodeSpec(stages=1, private=1)),),
}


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

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"model must be one of {', '.join(KINDS)}, not {self.kind!r}")
        for name, limit in _LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= limit:
                raise InputError(f"{name} must be a whole number from 1 to {limit}, not {value!r}")
        if self.width % self.heads:
            raise InputError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        if self.codes is not None and len(self.codes) != self.layers:
            raise InputError(f"{len(self.codes)} codes were given for {self.layers} layers")
        if any(max(code.keys.private, code.values.private) > self.width for code in self.codes or ()):
            raise InputError(f"a code cannot have more private values than the width ({self.width})")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ModelConfig":
        codes = fields["codes"] and tuple(LayerCode.from_dict(code) for code in fields["codes"])
        return cls(**{**fields, "codes": codes})

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def uses_time(self) -> bool:
        return self.kind == "hstu" and self.time_buckets > 1

    @property
    def receptive_field(self) -> int:
        """How many of the newest events can affect a recommendation."""
        return self.layers * (self.window - 1) + 1

    @property
    def full_kv_bytes_per_event(self) -> int:
        return self.layers * 2 * self.width * 2

    @property
    def kv_bytes_per_event(self) -> int:
        return self.full_kv_bytes_per_event if self.codes is None else sum(code.nbytes for code in self.codes)


def choose_codes(config: ModelConfig, name: str, budget: float | None = None) -> tuple[LayerCode, ...]:
    """The named code for each layer, shrunk if needed to `budget`, a share of the fp16 cache."""
    if name not in _CODES:
        raise InputError(f"code must be one of {', '.join(_CODES)}, not {name!r}")
    for code in _CODES[name]:
        share = code.nbytes * config.layers / config.full_kv_bytes_per_event
        if budget is None or share <= budget:
            wide = code is _CODES["default"][0] and _suits_wide_first_layer(config)
            return (_wide_first_layer(config) if wide else code, *(code,) * (config.layers - 1))
    raise InputError(
        f"a budget of {budget:g} is too small: at width {config.width} the smallest {name} code "
        f"takes {share:.5g} of the full cache"
    )


def _suits_wide_first_layer(config: ModelConfig) -> bool:
    """A wide pool is gathered from, which is cheap only for a short window."""
    return config.layers > 1 and config.items > 256 and config.window <= 512


def _wide_first_layer(config: ModelConfig) -> LayerCode:
    """Most of the loss from compression is in the first layer, whose K and V depend on the item alone.

    There, the same four bytes buy most as one index each, into pools with a row for every item that fits.
    """
    spec = CodeSpec(stages=1, pool_size=min(config.items, MAX_POOL_SIZE))
    return LayerCode(spec, spec)
