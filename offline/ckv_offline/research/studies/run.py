"""Running the studies, and writing what they find."""

import importlib
import json
import logging
import os
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.compression.plan import describe_codes, plan_document
from ckv_offline.data.histories import Histories
from ckv_offline.data.splits import split_of
from ckv_offline.metrics.intervals import Estimate
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Check, Finding, NoChange, Outcome, Setting
from ckv_offline.research.studies.options import StudyOptions
from ckv_offline.research.studies.report.first_screen import HEADINGS, first_screen
from ckv_offline.research.studies.report.page import render
from ckv_offline.research.studies.trade_off import ServingCosts, trade_offs
from ckv_offline.research.studies.validation import Decision, Validation

log = logging.getLogger(__name__)

FORMAT = "collectivekv-study"
FORMAT_VERSION = 1
_OUTCOMES = {Setting: "setting", Check: "check", NoChange: "nothing to change"}


@torch.no_grad()
def study(
    bundle: Bundle,
    histories: Histories,
    options: StudyOptions,
    out: Path,
    compressed: Bundle | None = None,
    costs: ServingCosts | None = None,
) -> dict[str, Any]:
    """Writes report.html, results.json and plan.json in `out`, and returns the results."""
    split = split_of(bundle, histories)
    context = StudyContext(bundle, split.train, options, compressed)
    validation = Validation(context, histories, split.validation)
    findings: dict[str, Finding] = {}
    entries, decided_by = {}, "default"
    for number, name in enumerate(options.names, 1):
        began, codes = time.monotonic(), context.plan.codes
        log.info("study %d/%d: %s", number, len(options.names), name)
        module = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
        finding = findings[name] = module.run(context)
        entries[name] = _entry(module.QUESTION, finding, *_settled(finding.outcome, context, validation))
        decided_by = decided_by if context.plan.codes == codes else name
        log.info("  %s, %.0f s", entries[name]["outcome"], time.monotonic() - began)

    trade_off, saving = trade_offs(context, validation, costs)
    plan = plan_document(context.plan, bundle.version, decided_by)
    given = compressed or (bundle if bundle.config.codes else None)
    results = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model_version": bundle.version,
        "model": replace(bundle.config, codes=None).to_dict(),
        "options": asdict(options),
        "users": {name: len(users) for name, users in context.users.items()},
        "compressed_model": {
            "model_version": given.version if given else None,
            "codes": describe_codes(context.compressed.config.codes or ()),
        },
        "summary": first_screen(context, entries, saving.lines),
        "saving": saving.figures,
        "trade_off": trade_off.figures,
        "verdict": trade_off.lines + [finding.verdict for finding in findings.values() if finding.verdict],
        "failed_gates": [name for name, entry in entries.items() if entry["passed"] is False],
        "plan": plan,
        "studies": entries,
    }
    _write(out / "plan.json", json.dumps(plan, indent=2) + "\n")
    _write(out / "results.json", json.dumps(results, indent=2, allow_nan=False) + "\n")
    _write(out / "report.html", render(results, findings, context.plan.codes))
    return results


def _settled(
    outcome: Outcome, context: StudyContext, validation: Validation
) -> tuple[Outcome, Decision | None]:
    """A setting that validation does not keep is nothing to change."""
    if not isinstance(outcome, Setting):
        return outcome, None
    if outcome.plan == context.plan:
        return NoChange(f"The plan already has what this study would choose. {outcome.text}"), None
    log.info("  validating: %s", outcome.text)
    if (decision := validation.decide(outcome)).kept:
        return outcome, decision
    return NoChange(f"Tried: {outcome.text} Not kept, since {decision.reason}."), decision


def check_inputs(bundle: Bundle, compressed: Bundle | None, out: Path) -> None:
    """Finds what would otherwise fail only after the studies."""
    if compressed and compressed.config.codes is None:
        raise InputError("--compressed needs a compressed bundle, and this one has a full cache")
    if compressed and (
        compressed.item_ids != bundle.item_ids
        or replace(compressed.config, codes=None) != replace(bundle.config, codes=None)
    ):
        raise InputError("--compressed needs a bundle with the same shape and items as the one studied")
    if (out / "bundle.json").exists():
        raise InputError(f"{out} holds a model bundle; choose another --out")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create the directory {out}: {error.strerror}") from error
    if not os.access(out, os.W_OK):
        raise InputError(f"cannot write to {out}")


def summarise(results: dict[str, Any], out: Path) -> str:
    parts = ("\n  ".join([heading, *results["summary"][key]]) for key, heading in HEADINGS.items())
    return "\n".join(
        [*parts, "Against the full cache", f"  {results['verdict'][0]}", f"Open {out / 'report.html'}."]
    )


def _entry(question: str, finding: Finding, outcome: Outcome, decision: Decision | None) -> dict[str, Any]:
    reason = f"{outcome.text} Kept, since {decision.reason}." if decision and decision.kept else outcome.text
    return {
        "question": question,
        "summary": " ".join(finding.summary),
        "outcome": _OUTCOMES[type(outcome)],
        "reason": reason,
        "proposal": "inconclusive"
        if isinstance(outcome, NoChange) and outcome.inconclusive
        else outcome.text,
        "passed": outcome.passed if isinstance(outcome, Check) else None,
        "validation": decision and {"kept": decision.kept, **_plain(decision.figures)},
        "figures": _plain(finding.figures),
        "control": _plain(finding.control),
        "listings": finding.listings,
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Estimate):
        return value._asdict()
    return {key: _plain(inner) for key, inner in value.items()} if isinstance(value, dict) else value


def _write(path: Path, text: str) -> None:
    staged = path.with_name(f".{path.name}.partial")
    try:
        staged.write_text(text, "utf-8", errors="backslashreplace")
        staged.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
