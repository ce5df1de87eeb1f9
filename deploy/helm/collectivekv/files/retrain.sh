#!/bin/sh
# Brings the served model up to date on the store's events, and rolls it out unless it is worse.
# That is a refresh, which keeps every user's codes, until the encoder is RETRAIN_DAYS old.
#
# CKV_STORE, CKV_TARGET and CKV_TOKEN (the admin's) name the store and any one server. MODELS is the servers'
# --model-root, as mounted here. Arguments go to `ckv train`. Exit status 3 means that the new model lost,
# or that its pools failed one of the quick checks.
set -eu

work=$(mktemp -d)
upload=
trap 'rm -rf "$work" ${upload:+"$upload"}' EXIT
trap 'exit 143' INT TERM

if ! upload=$(mktemp -d "${MODELS:?}/candidate-XXXXXX"); then
    echo "User $(id -u) must be able to write $MODELS, to roll a model out. Nothing was trained." >&2
    exit 1
fi
rmdir "$upload"

cut=$(($(date +%s) - ${TEST_HOURS:-3} * 3600))
served=$(ckv model status --json)
ckv model fetch --out "$work/incumbent"
exported=$(ckv store export --out "$work/events.parquet" --items-out "$work/items.parquet" --json)
items=
if ckv inspect "$work/incumbent" --json | grep -q '"scores_new_items": true' &&
    echo "$exported" | grep -q '"items": [1-9]'; then
    items="--items=$work/items.parquet"
fi
ckv train "$work/events.parquet" --refresh "$work/incumbent" --retrain-days "${RETRAIN_DAYS:-28}" \
    --until "$cut" --out "$work/candidate" ${items:+"$items"} "$@"
ckv evaluate "$work/candidate" "$work/events.parquet" --incumbent "$work/incumbent" ${items:+"$items"} \
    --max-drop "${MAX_DROP:-0.05}" --gate
made=$(ckv inspect "$work/candidate" --json)
if echo "$made" | grep -q '"click": null' && echo "$made" | grep -q '"pool_bytes": [1-9]'; then
    ckv study "$work/candidate" "$work/events.parquet" --only quick --gate --out "$work/study"
fi

now=$(ckv model status --json)
if [ "$now" != "$served" ]; then
    echo "The model was swapped during training, so the comparison is stale. Nothing was rolled out." >&2
    exit 1
fi

# One server checks it and copies it into the store, from which every other takes it.
upload=$(mktemp -d "$MODELS/candidate-XXXXXX")
cp "$work/candidate"/* "$upload"
chmod -R a+rX "$upload"
ckv model load "$(basename "$upload")"
