"""The whole job on a synthetic log, through the same code as the real commands."""

import logging
import tempfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ckv.options import table
from ckv_loadtest.generator import Load, run_load
from ckv_loadtest.local_server import LocalServer
from ckv_loadtest.traffic import Traffic
from ckv_models.bundle import Bundle
from ckv_models.devices import prepare
from ckv_offline.data.synthetic import write_synthetic_log
from ckv_offline.files.event_file import read_events
from ckv_offline.pipeline import train_bundle
from ckv_offline.tasks.next_item.evaluation import evaluate
from ckv_offline.training.settings import Settings
from ckv_server.engine.footprint import footprint
from ckv_store.base import open_store
from collectivekv import Client, Event
from collectivekv._channel import Endpoint

log = logging.getLogger(__name__)

_USERS = 1000
_SETTINGS = Settings(epochs=4, distill_epochs=1)
_RATE, _SECONDS = 100, 3
_USER, _NEW_ITEMS = "user-0", ("topic07-00", "topic07-03", "topic07-05")


def run_demo() -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="ckv-demo-") as directory:
        events, store, model, full = (
            Path(directory, name) for name in ("events.csv", "store", "model", "full")
        )
        log.info("Writing a synthetic log of %d users, and training on it", _USERS)
        write_synthetic_log(events, _USERS)
        with read_events(events) as file, closing(open_store(store)) as opened:
            histories = file.histories()
            for batch in file.events(5000):
                opened.append(batch)
        device = prepare("auto", None)
        bundle = train_bundle(histories, _SETTINGS, device, model, keep_full=full)
        quality = evaluate(bundle, histories, device)
        quality["full"] = evaluate(Bundle.load(full), histories, device)["model"]

        log.info("Starting the server; the first start compiles its kernels")
        with LocalServer(model, store, "--log-level", "warning") as server, Client(server.target) as client:
            user = histories.user_ids.index(_USER)
            history = histories.items[histories.starts[user] : histories.ends[user]]
            session = [Event(item_id=item) for item in _NEW_ITEMS]
            shown = {
                "history": [histories.item_ids[item] for item in history],
                "recommendations": client.recommend(_USER, 5).item_ids,
                "new_user": client.recommend("newcomer", 5).item_ids,
                "new_user_after_events": client.recommend("newcomer", 5, events=session).item_ids,
            }
            [load] = run_load(Endpoint(server.target), Traffic(histories, 200, 10, 0), Load(_RATE, _SECONDS))
    sizes = {
        "kv_bytes_per_event": bundle.config.kv_bytes_per_event,
        "full_kv_bytes_per_event": bundle.config.full_kv_bytes_per_event,
        **asdict(footprint(bundle.model)),
    }
    return {"data": "synthetic", **shown, "quality": quality, **sizes, "load": load.summary()}


def describe(result: dict[str, Any]) -> str:
    quality, load = result["quality"], result["load"]
    ours, full = result["kv_bytes_per_event"], result["full_kv_bytes_per_event"]
    lines = {
        "model": ("collective cache", f"{ours} ({ours / full:.2%})"),
        "full": ("full cache", f"{full}"),
        "last_item_only": ("last item only", ""),
        "popularity": ("popularity", ""),
    }
    rows = [["", "HR@10", "NDCG@10", "bytes an event"]]
    rows += [
        [name, *(f"{x:.4f}" for x in quality[key].values()), size] for key, (name, size) in lines.items()
    ]
    resident = result["resident_bytes_per_user"]
    latency = f"p50 {load['p50_ms']:.1f} ms, p99 {load['p99_ms']:.1f} ms" if load["p50_ms"] else "no reply"
    return f"""
Recommendations over gRPC (all data is synthetic)
  {_USER} last saw:  {", ".join(result["history"][-6:])}
  and is offered:   {", ".join(result["recommendations"])}
  a new user gets popular items:  {", ".join(result["new_user"])}
  and after three topic07 events: {", ".join(result["new_user_after_events"])}

Quality on each user's held-out last event, and cache size
{table(rows)}
All in, a user with a full window takes {resident:,} bytes, \
{resident / result["full_kv_bytes_per_user"]:.1%} \
of their fp16 K and V. All users share {result["pool_bytes"]:,} bytes of pools.

Latency at {load["offered_rate"]:.0f} requests a second, each storing a new event durably
  {latency}, {load["errors"]} errors"""
