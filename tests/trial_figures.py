"""What a trial measured. `make trials` keeps it for docs/results/trials.md, and `pytest -s` shows it."""

import json
import os
from pathlib import Path


def record(name, **figures):
    """Call it after the trial's checks, so that a failed run leaves no figures."""
    print(f"\n{name}: {json.dumps(figures)}")
    if folder := os.environ.get("TRIAL_FIGURES"):
        import torch

        from ckv_loadtest.bench.harness import machine

        kept = figures | {"machine": machine(torch.device("cpu"))}
        Path(folder, f"{name}.json").write_text(json.dumps(kept) + "\n")
