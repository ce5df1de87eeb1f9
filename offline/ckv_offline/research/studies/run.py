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
from ckv_models.config import LayerCode
from ckv_models.errors import InputError
from ckv_offline.compression.plan import describe_codes, plan_document
from ckv_offline.data.histories import Histories
from ckv_offline.data.splits import split_of
from ckv_offline.metrics.intervals import Estimate
from ckv_offline.research.studies.context import StudyContext
from ckv_offline.research.studies.finding import Finding
from ckv_offline.research.studies.options import StudyOptions
from ckv_offline.research.studies.report.page import render
from ckv_offline.research.studies.trade_off import ServingCosts, trade_off

log = logging.getLogger(__name__)

FORMAT = "collectivekv-study"
FORMAT_VERSION = 1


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
    findings: dict[str, Finding] = {}
    questions, decided_by = {}, "default"
    for number, name in enumerate(options.names, 1):
        began = time.monotonic()
        log.info("study %d/%d: %s", number, len(options.names), name)
        module = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
        findings[name], questions[name] = module.run(context), module.QUESTION
        if codes := findings[name].codes:
            context.codes, decided_by = codes, name
        log.info("  %.0f s", time.monotonic() - began)

    figures, lines = trade_off(context, split.validation, costs)
    plan = plan_document(context.codes, bundle.version, decided_by)
    failed = [name for name, finding in findings.items() if finding.passed is False]
    results = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model_version": bundle.version,
        "model": context.config.to_dict(),
        "options": asdict(options),
        "users": {name: len(users) for name, users in context.users.items()},
        "compressed_model": {
            "model_version": context.given.version if context.given else None,
            "codes": describe_codes((context.given.config.codes if context.given else None) or context.codes),
        },
        "trade_off": figures,
        "verdict": lines + [finding.verdict for finding in findings.values() if finding.verdict],
        "failed_gates": failed,
        "plan": plan,
        "studies": {name: _entry(questions[name], finding) for name, finding in findings.items()},
    }
    _write(out / "plan.json", json.dumps(plan, indent=2) + "\n")
    _write(out / "results.json", json.dumps(results, indent=2, allow_nan=False) + "\n")
    _write(out / "report.html", render(results, findings, context.codes))
    return results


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
    plan = results["plan"]
    codes = describe_codes(tuple(map(LayerCode.from_dict, plan["codes"])))
    lines = [
        *results["verdict"],
        f"Plan ({plan['decided_by']}), {plan['kv_bytes_per_event']} bytes an event:",
    ]
    lines += [f"  layer {layer}: {code}" for layer, code in enumerate(codes, 1)]
    if results["failed_gates"]:
        lines.append(f"Failed gates: {', '.join(results['failed_gates'])}")
    return "\n".join(
        [*lines, f"Open {out / 'report.html'}, and give {out / 'plan.json'} to ckv compress --plan."]
    )


def _entry(question: str, finding: Finding) -> dict[str, Any]:
    return {
        "question": question,
        "summary": " ".join(finding.summary),
        "proposal": finding.proposal or "inconclusive",
        "passed": finding.passed,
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
