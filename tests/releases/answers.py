"""Opens what a release stored, as its users would, and returns what comes out. It may change the files."""

import json
from dataclasses import asdict
from functools import partial

from collectivekv import ClientError, Event, TagFilter
from releases.making import DELETED_USER, LONG_USER, ODD_IDS, load_dump
from service_harness import ADMIN, Server, ckv, scored
from valkey_harness import Valkey

NOW = 1_703_000_000


def questions(folder):
    """Each fixture's name, and the function that asks it."""
    bundles = {f"bundles/{path.name}": partial(_bundle, path) for path in sorted(folder.glob("bundles/*"))}
    others = {"store": _sqlite, "backup": _backup, "valkey": _valkey, "plan": _plan}
    return bundles | {name: partial(ask, folder) for name, ask in others.items()}


def history_in(bundle):
    """Longer than the window, and than one step may add."""
    item_ids = json.loads((bundle / "items.json").read_text())
    return [item_ids[n * n % len(item_ids)] for n in range(45)], item_ids[:20]


def _bundle(path):
    folder, (history, candidates) = path.parents[1], history_in(path)
    log = folder / ("clicks.csv" if path.name.startswith("click") else "events.csv")
    events = [Event(item_id=item, time=1_700_000_000 + n**3) for n, item in enumerate(history)]
    with Server(path, folder / f"store-{path.name}") as server:
        client = server.client()
        served = {
            "rebuilt": scored(client.rank("ann", candidates, events=events[:-1], time=NOW)),
            "stepped": scored(client.rank("ann", candidates, events=events[-1:], time=NOW)),
            "top": client.recommend("ann", 3, time=NOW).item_ids,
            "session": scored(client.rank("", candidates, events=events[:5], time=NOW)),
            "cold": scored(client.recommend("nobody", 5)),
            "similar": {item.item_id: item.score for item in client.similar_items(history[0], 3)},
        }
    described = ckv("inspect", path)
    kept = ("model_version", "task", "kv", "kv_bytes_per_event", "pool_bytes", "model", "rules", "training")
    return {
        "served": served,
        "inspect": {key: described[key] for key in kept},
        "evaluate": ckv("evaluate", path, log, "--threads", 1),
    }


def _store(folder, store):
    with Server(folder / "bundles/full", store, "--admin-token", ADMIN) as server:
        client = server.client(token=ADMIN)
        found = {
            "model": asdict(client.get_model()),
            "histories": {
                user: [
                    [e.item_id, e.time.isoformat(), e.event_id, e.event_type]
                    for e in client.get_history(user).events
                ]
                for user in ("user-0", "long", "gone", *ODD_IDS)
            },
            "items": [asdict(item) for item in client.get_items(["trend-03", "trend-04", "007", "7"])],
            "recommended": {
                user: scored(client.recommend(user, 5, time=NOW, tags=TagFilter(all_of=["shelf:0"])))
                for user in ("user-0", "long", "gone")
            },
            "sent again": [
                outcome.status for outcome in client.ingest(DELETED_USER + LONG_USER[4:7]).outcomes
            ],
        }
        try:
            found["rollback"] = asdict(client.rollback_model())
        except ClientError as error:
            found["rollback"] = error.code.name
    loaded = ckv("ingest", folder / "events.csv", "--store", store)
    exported = ckv("store", "export", "--store", store, "--out", folder / "exported.csv")
    return found | {"loaded again": [loaded["accepted"], loaded["duplicates"]], "export": exported}


def _sqlite(folder):
    return _store(folder, folder / "store")


def _backup(folder):
    restored = ckv("store", "restore", folder / "backup.db", "--store", folder / "restored")
    return {"restore": restored} | _store(folder, folder / "restored")


def _valkey(folder):
    with Valkey() as server:
        load_dump(server, folder / "valkey.json")
        return _store(folder, server.url)


def _plan(folder):
    made = ckv(
        *("compress", folder / "bundles/full", folder / "events.csv", "--plan", folder / "study/plan.json"),
        *("--epochs", 0, "--min-quality", 0.01, "--threads", 1, "--out", folder / "planned"),
    )
    return {"codes": made["model"]["codes"], "kv_bytes_per_event": made["kv_bytes_per_event"]}
