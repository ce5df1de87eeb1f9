#!/bin/bash
# `make insights`: measures docs/results/insights.md, on MovieLens and the bundles of `ckv quality`.
set -euo pipefail
data=$(realpath "$1") work=$(realpath "$2") kept=$(realpath "$(dirname "$0")")/insights
films=$work/bundles/ml-1m-sasrec-collective hstu=$work/bundles/ml-100k-hstu-collective
mkdir -p "$work/insights" "$kept"
cd "$work/insights"

awk '{ print > ($1 % 2 ? "odd.data" : "even.data") }' "$data/ml-100k/u.data"
awk -F :: '{ print > ($1 % 2 ? "odd.dat" : "even.dat") }' "$data/ml-1m/ratings.dat"
[ -d half ] || ckv train even.data --epochs 10 --distill-epochs 1 --threads 1 --out half

ckv explain "$films" "$data/ml-1m/ratings.dat" --user 1 --item 364 --json > explain.json
ckv onboarding half even.data --new-users odd.data --json > onboarding-half.json
ckv onboarding "$films" even.dat --new-users odd.dat --json > onboarding-ml-1m.json
ckv audit-deletion "$films" odd.dat --json > audit.json
python -m ckv_loadtest.bench.drift half even.data odd.data --json > drift-half.json
python -m ckv_loadtest.bench.drift "$films" "$data/ml-1m/ratings.dat" --json > drift-ml-1m.json
python -m ckv_loadtest.bench.drift "$hstu" "$data/ml-100k/u.data" --json > drift-hstu.json
cp ./*.json "$kept"
