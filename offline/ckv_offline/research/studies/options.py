"""What a user may choose about a run of the studies."""

from dataclasses import dataclass

from ckv_models.errors import InputError

# In the order they run. Those that propose a plan come first, so that the rest can examine it.
NAMES = (
    "svd",
    "rate-distortion",
    "headroom",
    "residual-modes",
    "gray-wyner",
    "pid",
    "self-test",
    "information",
    "pool-health",
    "norm-balance",
    "sinks",
    "positional-heads",
    "frequency-bands",
    "head-roles",
    "readout",
    "pool-browser",
)
_BUDGETS = range(2, 17)


@dataclass(frozen=True)
class StudyOptions:
    names: tuple[str, ...] = NAMES
    budgets: tuple[int, ...] = (4,)  # Mean bytes per event and layer. The first is the plan's.
    max_pool: int = 4096
    sample: int = 65_536  # Events that pools are fitted to.
    seed: int = 0


def chosen_names(only: str | None) -> tuple[str, ...]:
    if only is None:
        return NAMES
    asked = {name.strip().lower().replace("_", "-") for name in only.split(",") if name.strip()}
    if not asked or asked - set(NAMES):
        unknown = min(asked - set(NAMES), default=only)
        raise InputError(f"there is no study called {unknown!r}; choose from {', '.join(NAMES)}")
    return tuple(name for name in NAMES if name in asked)


def chosen_budgets(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not set(parts) <= {str(size) for size in _BUDGETS}:
        raise InputError(f"--bytes takes whole numbers from {_BUDGETS[0]} to {_BUDGETS[-1]}, not {text!r}")
    return tuple(dict.fromkeys(map(int, parts)))
