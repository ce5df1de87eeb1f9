"""The keyed tag against a checksum: how many bad records each lets a server use."""

import copy
import random
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ckv_loadtest.ablations.site import ROOM_BYTES, Site, new_site
from ckv_models.bundle import Bundle
from ckv_offline.data.histories import Histories
from ckv_offline.metrics.seeds import SEEDS, Figures, SeededRow
from ckv_server.engine.core import MAX_STEP_EVENTS
from ckv_server.serving.snapshots import layout_name
from ckv_store.code_tags import CodeTagger
from ckv_store.events import Event, SavedCodes

_USERS, _EVENTS = 20, 2 * MAX_STEP_EVENTS
_FAULTS = ("a flipped bit", "another user's", "another store's", "another model's")


class _Checksum(CodeTagger):
    def _tag(self, body: bytes, names: tuple[str, ...]) -> bytes:
        return zlib.crc32(body).to_bytes(16)


def tag(bundle: Bundle, log: Histories) -> Iterator[SeededRow]:
    if (log.lengths >= 2 * _EVENTS).sum() < 2:
        return
    other = replace(bundle, model=copy.deepcopy(bundle.model))
    other.model.embedding.weight.data.neg_()
    found = [[_served(bundle, other, log, seed, keyed) for seed in SEEDS] for keyed in (True, False)]
    for setup, faults in ((_FAULTS[0], _FAULTS[:1]), ("foreign records", _FAULTS[1:])):
        ours, control = ([sum(each[f] for f in faults) / len(faults) for each in side] for side in found)
        aim = Figures("share served", ours, control, lower_is_better=True)
        yield SeededRow(
            "The keyed tag", "a checksum", setup, aim, facts={"ours": found[0], "control": found[1]}
        )


def _served(bundle: Bundle, other: Bundle, log: Histories, seed: int, keyed: bool) -> dict[str, float]:
    """Each record is put where the user's own belongs. The other store has their later events."""
    rng, served = random.Random(seed), Counter[str]()
    long = log.starts[log.lengths >= 2 * _EVENTS].tolist()
    starts = {str(start): start for start in rng.sample(long, min(_USERS, len(long)))}
    with new_site(bundle) as site, new_site(bundle) as elsewhere:
        rival, users = Site(other, site.store, ROOM_BYTES, "always"), list(starts)
        for store, skip in ((site.store, 0), (elsewhere.store, _EVENTS)):
            store.code_tagger = store.code_tagger if keyed else _Checksum(b"")
            for user, start in starts.items():
                store.append(
                    [Event(user, log.item_ids[item]) for item in log.items[start + skip :][:_EVENTS]]
                )
        own = [_record(site, user) for user in users]
        for place, (user, data) in enumerate(zip(users, own, strict=True)):
            flipped = (int.from_bytes(data) ^ 1 << rng.randrange(8 * len(data))).to_bytes(len(data))
            records = data, flipped, own[place - 1], _record(elsewhere, user), _record(rival, user)
            for fault, record in zip(("sound", *_FAULTS), records, strict=True):
                site.store.save_codes(
                    [SavedCodes(user, _EVENTS, layout_name(site.engine), record)], ROOM_BYTES
                )
                before = site.count("cache_loads")
                _record(site, user)
                served[fault] += site.count("cache_loads") > before
    return {fault: count / len(users) for fault, count in served.items()}


def _record(site: Site, user: str) -> bytes:
    """After a request for which they are not resident."""
    site.engine.cache.drop(user)
    site.ask(user)
    site.saver.flush()
    return site.store.load_codes([user], layout_name(site.engine))[0] or b""
