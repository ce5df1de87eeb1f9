"""The few lines that open the report and end the command: what to do, what it saves, and what failed."""

from typing import Any

from ckv_offline.compression.plan import describe_codes
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import listed

HEADINGS = {"do": "What to do", "saves": "What it saves", "failed": "What failed"}


def first_screen(
    context: StudyContext, entries: dict[str, dict[str, Any]], saving: list[str]
) -> dict[str, list[str]]:
    checks = {name: entry for name, entry in entries.items() if entry["outcome"] == "check"}
    failed = [f"{name}: {entry['reason']}" for name, entry in checks.items() if not entry["passed"]]
    passed = f"Nothing. These checks passed: {listed(checks)}." if checks else "No check gave an answer."
    steps = ["Deal with the failed checks below."] * bool(failed) + _steps(context, entries)
    return {
        "do": steps,
        "saves": saving or ["Nothing against the default code."],
        "failed": failed or [passed],
    }


def _steps(context: StudyContext, entries: dict[str, dict[str, Any]]) -> list[str]:
    plan = context.plan
    if plan == context.default:
        tried = any(entry["validation"] for entry in entries.values())
        why = "validation kept no setting" if tried else "no study that ran has a setting to try"
        return [f"Change no setting: {why}, so plan.json holds the default code."]
    codes = "; ".join(f"layer {layer}: {code}" for layer, code in enumerate(describe_codes(plan.codes), 1))
    where = ", where FULL was trained with --kv full" * bool(context.given or context.config.outputs)
    return [
        f"Run ckv compress FULL EVENTS --plan plan.json --out MODEL{where}.",
        f"Its codes are {codes}.",
        *(f"It sets {name} to {value}." for name, value in plan.settings.items()),
    ]
