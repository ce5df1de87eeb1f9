"""Makes one of everything that users store, from synthetic logs, through the public interface alone."""

import base64
import json
from contextlib import chdir, closing

import valkey

from ckv_offline.data.synthetic import write_synthetic_log
from click_harness import synthetic_rows, write_rows
from collectivekv import Event, ItemUpdate
from service_harness import ADMIN, Server, ckv
from valkey_harness import Valkey

NEXT_ITEM = "--width 32 --window 24 --epochs 3 --distill-epochs 1 --threads 1 --config quick.toml"
CLICK = "--task click --width 16 --window 12 --epochs 1 --threads 1 --config quick.toml"
RECIPES = {
    "sasrec": f"train events.csv {NEXT_ITEM} --keep-full bundles/full",
    "hstu": f"train events.csv {NEXT_ITEM} --model hstu --until 1701000000",
    "paper": f"train events.csv {NEXT_ITEM} --recipe paper",
    "shared": "compress bundles/full events.csv --budget 0.025 --epochs 1 --threads 1",
    "click-sim": f"train clicks.csv {CLICK} --model sim",
    "click-sim-hard": f"train clicks.csv {CLICK} --model sim --search hard",
    "click-eta": f"train clicks.csv {CLICK} --model eta",
    "click-sdim": f"train clicks.csv {CLICK} --model sdim",
    "click-twin": f"train clicks.csv {CLICK} --model twin --keep-full bundles/click-full",
    "click-hstu": f"train clicks.csv {CLICK} --model hstu",
}
STUDY = "study bundles/full events.csv --sample 1000 --max-pool 256 --threads 1"

ODD_IDS = ["007", "7", "NA", "é😀 \n"]
DELETED_USER = [Event(user_id="gone", item_id="trend-01", time=1_700_000_000, event_id="gone-1")]
LONG_USER = [
    Event(user_id="long", item_id=f"trend-{n % 40:02}", time=1_700_000_000 + n, event_id=f"long-{n}")
    for n in range(70)
]


def make(folder):
    with chdir(folder):
        write_synthetic_log(folder / "events.csv", users=60)
        write_rows(folder / "clicks.csv", synthetic_rows(40, 30))
        (folder / "quick.toml").write_text("learning_rate = 0.01\n")
        for name, recipe in RECIPES.items():
            ckv(*recipe.split(), "--out", f"bundles/{name}")
        ckv(*STUDY.split(), "--only", "rate-distortion", "--out", "study")
        ckv("export", "bundles/sasrec", "--format", "vllm", "--out", "vllm")
        _fill(folder, folder / "store")
        ckv("store", "backup", "--store", "store", "--out", "backup.db")
        with Valkey() as server:
            _fill(folder, server.url)
            (folder / "valkey.json").write_text(json.dumps(_dump(server)))


def _fill(folder, store):
    """Events, a catalogue, both kinds of deletion, a swap, and the codes that a stop saves."""
    ckv("ingest", folder / "events.csv", "--store", store)
    with Server(folder / "bundles/full", store, "--admin-token", ADMIN) as server:
        client = server.client(token=ADMIN)
        odd = [
            Event(user_id=user, item_id=item, time=1_700_000_000.000001, event_id=item, event_type="buy")
            for user in ODD_IDS
            for item in ODD_IDS
        ]
        client.ingest([*odd, *DELETED_USER, *LONG_USER])
        client.update_items(
            [ItemUpdate(f"trend-{n:02}", tags=["trend", f"shelf:{n % 3}"]) for n in range(60)]
            + [ItemUpdate("trend-03", hidden=True), ItemUpdate("007", tags=["é"], hidden=True)]
        )
        client.delete_user("gone")
        client.delete_events("long", ["long-5", "long-68"])
        client.load_model("shared")
        client.recommend("long")


def _dump(server):
    """Commands that make the keys again. Unlike a snapshot, they suit any release of Valkey."""
    with closing(valkey.Valkey("127.0.0.1", server.port)) as client:
        commands = []
        for key in sorted(client.scan_iter()):
            match client.type(key):
                case b"string":
                    command = [b"SET", key, client.get(key)]
                case b"list":
                    command = [b"RPUSH", key, *client.lrange(key, 0, -1)]
                case b"set":
                    command = [b"SADD", key, *client.smembers(key)]
                case b"hash":
                    command = [b"HSET", key, *(part for pair in client.hgetall(key).items() for part in pair)]
                case b"zset":
                    members = client.zrange(key, 0, -1, withscores=True, score_cast_func=bytes)
                    command = [b"ZADD", key, *(part for pair in members for part in pair[::-1])]
                case other:
                    raise NotImplementedError(f"a key of type {other}")
            commands.append([base64.b64encode(part).decode() for part in command])
    return commands


def load_dump(server, path):
    with closing(valkey.Valkey("127.0.0.1", server.port)) as client, client.pipeline() as commands:
        for command in json.loads(path.read_text()):
            commands.execute_command(*map(base64.b64decode, command))
        commands.execute()
