"""The tables of docs/results/studies.md."""

from ckv_offline.research.markdown import table
from docgen.performance import Results
from docgen.performance_tables import Result, with_hardware

_LOGS = {"ml-100k": "MovieLens-100K", "online-retail": "Online Retail"}

# A row's study, its part, the key in each layer's entry, and a format.
_RANGES = {
    "Directions, of 128, that hold 90% of the variance": ("svd", "figures", "rank_90", ".0f"),
    "Their overlap between two groups of users": ("svd", "figures", "overlap", ".2f"),
    "The same by chance": ("svd", "control", "chance_overlap", ".2f"),
    "Variance that the item explains": ("svd", "figures", "item_share", ".0%"),
    "That the user explains, in the leading directions": ("svd", "figures", "user_share_leading", ".0%"),
    "The same in the residual": ("svd", "figures", "user_share_residual", ".0%"),
    "Variance left after a private value": ("residual-modes", "figures", "one_basis_error", ".0%"),
    "The same after a second stage": ("residual-modes", "figures", "second_stage_error", ".0%"),
    "Bits of the value's 8-bit index that the key's gives away": (
        "gray-wyner",
        "figures",
        "saved_bits",
        ".1f",
    ),
}


def _plan(log: Result) -> list[str]:
    sides, evaluated = [log["saving"][side] for side in ("plan", "default")], log["evaluated"]
    low, high = evaluated["comparison"]["interval_95"]
    return [
        *(" / ".join(f"{side[key]:,}" for side in sides) for key in ("kv_bytes_per_event", "bytes_per_user")),
        " / ".join(f"{evaluated[side]['ndcg@10']:.4f}" for side in ("model", "incumbent")),
        f"{evaluated['comparison']['difference']:+.4f} ({low:+.4f} to {high:+.4f})",
    ]


def _range(log: Result, study: str, part: str, key: str, form: str) -> str:
    found = [entry[key] for name, entry in log[study][part].items() if name.startswith("layer")]
    values = [value[0] if isinstance(value, list) else value for value in found]  # By the number of modes.
    return f"{min(values):z{form}} to {max(values):z{form}}"


def tables(measured: Results) -> dict[str, str]:
    logs = {title: measured[f"studies/{name}"] for name, title in _LOGS.items()}
    header = ["Log", "Code bytes an event", "A user, all in", "Test NDCG@10", "Difference, 95% interval"]
    plans = table(header, [[title, *_plan(log)] for title, log in logs.items()])
    ranges = [[what, *(_range(log, *how) for log in logs.values())] for what, how in _RANGES.items()]
    return {
        "plans": with_hardware(plans, *logs.values()),
        "svd": table(["", *logs], ranges),
    }
