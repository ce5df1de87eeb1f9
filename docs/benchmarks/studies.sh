#!/bin/bash
# `make studies`: measures docs/results/studies.md, on the bundles of `ckv quality`.
set -euo pipefail
data=$1 work=$2 kept=$(dirname "$0")/studies
mkdir -p "$kept"

measure() {
    local log=$1 bundles=$work/bundles/$1-$2 events=$data/$1/$3 out=$work/studies/$1
    [ -f "$out/results.json" ] || ckv study "$bundles-full" "$events" --out "$out" --threads 1
    [ -d "$out-planned" ] ||
        ckv compress "$bundles-full" "$events" --plan "$out/plan.json" --out "$out-planned" --threads 1
    ckv evaluate "$out-planned" "$events" --incumbent "$bundles-collective" --json > "$out-evaluated.json"
    # The other studies are left out, since some list the log's items.
    python - "$out/results.json" "$out-evaluated.json" > "$kept/$log.json" <<'END'
import json, sys
import torch
from ckv_loadtest.bench.harness import machine

study, evaluated = (json.load(open(path)) for path in sys.argv[1:])
shown = {name: study["studies"][name] for name in ("svd", "gray-wyner", "residual-modes")}
context = {"evaluated": evaluated, "machine": machine(torch.device("cpu"))}
print(json.dumps({key: study[key] for key in ("model_version", "saving", "plan")} | shown | context))
END
}

measure ml-100k sasrec u.data
measure online-retail default events.parquet
