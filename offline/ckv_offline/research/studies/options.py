"""What a user may choose about a run of the studies."""

from dataclasses import dataclass

from ckv_models.errors import InputError

# In the order they run. Those that propose settings come first, so that the rest can examine the plan.
NAMES = (
    "svd",
    "rate-distortion",
    "gray-wyner",
    "residual-modes",
    "pid",
    "frequency-bands",
    "lookalikes",
    "pool_merging",
    "self-test",
    "information",
    "pool-health",
    "norm-balance",
    "sinks",
    "rare_signals",
    "automata",
    "positional-heads",
    "head-roles",
    "headroom",
    "readout",
    "pool-browser",
)
USUAL = tuple(name for name in NAMES if name not in ("pool_merging", "automata"))
"""Those that run unless `--only` is given. The others did not beat their controls."""
QUICK = ("pool-health", "norm-balance", "sinks")
"""The checks that are cheap enough for every retraining. `--only quick` names them."""

_BUDGETS = range(2, 17)


@dataclass(frozen=True)
class StudyOptions:
    names: tuple[str, ...] = USUAL
    budgets: tuple[int, ...] = (4,)  # Mean bytes per event and layer. The first is the plan's.
    max_pool: int = 4096
    sample: int = 65_536  # Events that pools are fitted to.
    seed: int = 0
    fewest_bytes: bool = False  # Whether to aim at the default code's accuracy, and not the budget's best.


def chosen_names(only: str | None) -> tuple[str, ...]:
    if only is None:
        return USUAL
    known = {_spelled(name): (name,) for name in NAMES} | {"quick": QUICK}
    asked = {_spelled(name) for name in only.split(",") if name.strip()}
    if not asked or asked - known.keys():
        unknown = min(asked - known.keys(), default=only)
        raise InputError(f"there is no study called {unknown!r}; choose from quick, {', '.join(NAMES)}")
    return tuple(name for name in NAMES if any(name in known[each] for each in asked))


def _spelled(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def chosen_budgets(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not set(parts) <= {str(size) for size in _BUDGETS}:
        raise InputError(f"--bytes takes whole numbers from {_BUDGETS[0]} to {_BUDGETS[-1]}, not {text!r}")
    return tuple(dict.fromkeys(map(int, parts)))
