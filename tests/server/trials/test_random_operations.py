"""Random operations on a real server, against plain lists. LONG_TRIALS=1 makes 1,000 kills on each store.

To add an operation, write a method of `Trial` that does it to both the server and the `Reference`, and mark
it with `@operation`. One that returns a `Change` instead is also tried with a kill in the middle of it.
"""

import os
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import islice
from math import inf
from typing import Any, NamedTuple

import pytest

from ckv_server.engine.footprint import pool_bytes
from collectivekv import ClientError, Event
from service_harness import ADMIN, LONG, Server, model_scores, refreshed, scored, small_bundle
from trial_figures import record
from valkey_harness import Valkey, fresh

pytestmark = [pytest.mark.long, pytest.mark.timeout(4 * 3600 if LONG else 600)]

USERS = [f"user-{n}" for n in range(6)]
ITEMS = (50, 60, 40)  # Each model knows a different part of the catalogue.
START = 1_600_000_000
OPERATIONS = {}


@dataclass
class Reference:
    """What has been acknowledged."""

    model: str
    previous: str = ""
    canary: tuple = ("", 0)  # Its version and share.
    arrivals: dict = field(default_factory=lambda: {user: [] for user in USERS})
    erased: dict = field(default_factory=lambda: {user: {} for user in USERS})  # By event id.
    guests: dict = field(default_factory=lambda: {user: set() for user in USERS})
    received: dict = field(default_factory=dict)  # By event id, in order. Deletions take a number too.
    cleared: dict = field(default_factory=dict)  # By user: that number for the last deletion to reach them.

    def status(self, event):
        if event.event_id in self.erased[event.user_id] or (event.time and event.user_id in self.cleared):
            return "erased"
        return "duplicate" if event in self.arrivals[event.user_id] else "accepted"

    def add(self, events):
        statuses = []
        for event in events:
            statuses.append(self.status(event))
            if statuses[-1] == "accepted":
                self.arrivals[event.user_id].append(event)
                self.received[event.event_id] = len(self.received)
        return statuses

    def remove(self, user, events):
        self.erased[user] |= {event.event_id: event for event in events}
        self.arrivals[user] = [event for event in self.arrivals[user] if event not in events]

    def delete(self, user):
        self.remove(user, self.arrivals[user])
        for guest, merged in [(user, self.tick()), *self.guests[user]]:
            self.cleared[guest] = max(merged, self.cleared.get(guest, 0))
        self.guests[user] = set()

    def merge(self, guest, account):
        """Returns how many events joined the account, and how many predate a deletion."""
        if not (events := self.history(guest)):
            return 0, 0
        self.remove(guest, events)
        cleared = self.cleared.get(account)
        kept = [e for e in events if not cleared or (not e.time and self.received[e.event_id] > cleared)]
        for event in kept:
            self.erased[account].pop(event.event_id, None)
            self.arrivals[account].append(replace(event, user_id=account))
        links = self.guests[account] | self.guests[guest] | {(guest, self.tick())}
        self.guests |= {guest: set(), account: {link for link in links if link[0] != account}}
        return len(kept), len(events) - len(kept)

    def tick(self):
        return self.received.setdefault(object(), len(self.received))

    def history(self, user):
        return sorted(self.arrivals[user], key=lambda e: (e.time or inf, e.time or self.received[e.event_id]))

    def model_of(self, user):
        """Servers of every release must agree on this."""
        version, share = self.canary
        drawn = int.from_bytes(blake2b(f"{version}/{user}".encode(), digest_size=6).digest())
        return version if drawn < share * 256**6 else self.model

    def serve(self, version):
        self.canary = "", 0
        if version != self.model:
            self.model, self.previous = version, self.model


class Change(NamedTuple):
    """A call that is safe to repeat."""

    call: Callable[[], Any]
    acknowledged: Callable[[Any, bool], None]  # Given the reply, and whether an earlier try may have worked.


def operation(weight):
    def register(method):
        OPERATIONS[method] = weight
        return method

    return register


class Trial:
    def __init__(self, seed, folder, store):
        self.rng, self.done, self.sent = random.Random(seed), Counter(), 0
        self._dated = set()
        bundles = [small_bundle(n, items=items, window=6) for n, items in enumerate(ITEMS)]
        bundles += [refreshed(bundle, seed) for bundle in bundles for seed in (5, 6)]
        self.bundles = {bundle.version: bundle for bundle in bundles}
        for version, bundle in self.bundles.items():
            bundle.save(folder / "models" / version)
        self.reference = Reference(bundles[0].version)
        self._pools, self.roomy = max(pool_bytes(bundle.model) for bundle in bundles), True
        self._arguments = folder / "models" / bundles[0].version, store, "--admin-token", ADMIN
        self.start()

    def start(self):
        """With room for about three users, and if it is `roomy`, for a canary with another encoder."""
        room = 2 * self._pools + 12_000 if self.roomy else self._pools + 5000
        self.server = Server(*self._arguments, "--cache-bytes", room)
        self.client = self.server.client(token=ADMIN)

    def restart(self):
        self.server.kill()
        self.server.__exit__()
        self.start()
        self.done["kills"] += 1

    def step(self):
        [chosen] = self.rng.choices(list(OPERATIONS), OPERATIONS.values())
        if change := chosen(self):
            change.acknowledged(change.call(), False)
        self.done[chosen.__name__] += 1

    def kill(self):
        """In the middle of a change, which is repeated unless it was acknowledged."""
        rng = self.rng
        while not (change := (chosen := rng.choice(list(OPERATIONS)))(self)):
            pass
        needs_room = self.roomy and (self.reference.canary[0] or chosen is Trial.load_canary)
        self.roomy = needs_room or rng.random() < 0.3
        self.done["loads"] += int(self.server.metric("ckv_cache_loads_total"))
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(change.call)
            time.sleep(rng.choice([0.002, 0.01, 0.05]) * rng.random())
            self.server.kill()
        self.restart()
        try:
            reply, repeated = running.result(), False
        except ClientError:
            reply, repeated = change.call(), True
            self.done["interrupted"] += 1
        change.acknowledged(reply, repeated)
        self.check_everything()

    def new_events(self, user):
        rng, reference, events = self.rng, self.reference, []
        for _ in range(rng.choice([1, 1, 1, 3, 40])):
            self.sent += 1
            late = rng.choice([0] * 8 + [5, 500])
            when = None if user in reference.cleared else START + self.sent - late
            # A merge takes the same item at the same time for one event, which the reference leaves out.
            item = rng.choice([n for n in range(65) if (n, when) not in self._dated])
            self._dated |= {(item, when)} if when else set()
            event = Event(user_id=user, item_id=f"item-{item}", time=when, event_id=str(self.sent))
            past = reference.arrivals[user] + list(islice(reversed(reference.erased[user].values()), 20))
            events.append(rng.choice(past) if past and rng.random() < 0.1 else event)
        return events

    def family(self):
        """The other models that have the served one's encoder."""
        served = self.bundles[self.reference.model]
        same = [v for v, bundle in self.bundles.items() if bundle.encoder_version == served.encoder_version]
        return [version for version in same if version != served.version]

    def stored(self, events, outcomes, repeated):
        for expected, outcome in zip(self.reference.add(events), outcomes, strict=True):
            assert outcome.status in (expected, "duplicate" if repeated and expected == "accepted" else None)

    @operation(6)
    def ingest(self):
        users = self.rng.sample(USERS, 2)
        if self.reference.cleared.keys() >= set(users):  # The server's times for the two might tie, or not.
            users.pop()
        events = [event for user in users for event in self.new_events(user)]
        return Change(
            lambda: self.client.ingest(events),
            lambda reply, repeated: self.stored(events, reply.outcomes, repeated),
        )

    @operation(12)
    def recommend(self):
        events = self.new_events(user := self.rng.choice(USERS))
        seen = self.rng.random() < 0.7

        def acknowledged(reply, repeated):
            self.stored(events, reply.outcomes, repeated)
            self.check_reply(user, reply, seen)

        return Change(lambda: self.client.recommend(user, 99, events=events, include_seen=seen), acknowledged)

    @operation(1)
    def delete_user(self):
        user = self.rng.choice(USERS[:2])
        return Change(lambda: self.client.delete_user(user), lambda *_: self.reference.delete(user))

    @operation(2)
    def merge(self):
        """Within two groups, since a deletion stops all whom it reaches from sending times."""
        guest, account = self.rng.sample(USERS[:3] if self.rng.random() < 0.4 else USERS[3:], 2)

        def acknowledged(reply, repeated):
            expected = self.reference.merge(guest, account)
            assert (reply.merged, reply.erased) in ((expected, (0, 0)) if repeated else (expected,))
            self.done["merged events"] += expected[0]

        return Change(lambda: self.client.merge_users(guest, account), acknowledged)

    @operation(2)
    def delete_events(self):
        past = self.reference.arrivals[user := self.rng.choice(USERS)]
        if not (gone := self.rng.sample(past, min(len(past), 1000, self.rng.choice([1, 5, len(past) // 2])))):
            return None

        def acknowledged(reply, repeated):
            assert reply.deleted in ((0, len(gone)) if repeated else (len(gone),))
            self.reference.remove(user, gone)

        return Change(lambda: self.client.delete_events(user, [e.event_id for e in gone]), acknowledged)

    @operation(1)
    def swap(self):
        version = self.rng.choice(list(self.bundles))
        return Change(lambda: self.client.load_model(version), lambda *_: self.reference.serve(version))

    @operation(1)
    def refresh(self):
        """A swap that keeps the cache, to a model that may score more items or fewer."""
        version = self.rng.choice(self.family())
        return Change(lambda: self.client.load_model(version), lambda *_: self.reference.serve(version))

    @operation(1)
    def roll_back(self):
        if not (version := self.reference.previous):
            return None
        immediate = self.rng.random() < 0.5
        return Change(
            lambda: self.client.rollback_model(model_version=version, immediate=immediate),
            lambda *_: self.reference.serve(version),
        )

    @operation(1)
    def load_canary(self):
        others = self.bundles.keys() - {self.reference.model} if self.roomy else self.family()
        version = self.rng.choice(sorted(others))
        share = self.rng.choice([0.3, 0.5, 0.7])
        return Change(
            lambda: self.client.load_model(version, traffic_share=share),
            lambda *_: setattr(self.reference, "canary", (version, share)),
        )

    @operation(1)
    def end_canary(self):
        if (version := self.reference.canary[0]) and self.rng.random() < 0.5:
            return Change(
                lambda: self.client.promote_canary(model_version=version),
                lambda *_: self.reference.serve(version),
            )
        return Change(
            lambda: self.client.drop_canary(), lambda *_: self.reference.serve(self.reference.model)
        )

    @operation(2)
    def evict(self):
        """More users than the cache holds."""
        before = self.server.metric("ckv_cache_evictions_total")
        for user in self.rng.sample(USERS, len(USERS)):
            self.check_user(user)
        self.done["evictions"] += int(self.server.metric("ckv_cache_evictions_total") - before)

    def check_user(self, user):
        self.check_reply(user, self.client.recommend(user, 99, include_seen=True), True)

    def check_reply(self, user, reply, include_seen):
        bundle = self.bundles[self.reference.model_of(user)]
        known = [bundle.item_index.get(event.item_id) for event in self.reference.history(user)]
        items = [item for item in known if item is not None]
        assert (reply.model_version, reply.source) == (bundle.version, "model" if items else "popular")
        if items:
            scores = model_scores(bundle.model, items[-99:]).tolist()
            seen = {bundle.output_index.get(event.item_id) for event in self.reference.history(user)}
            eligible = set(range(len(scores))) - (set() if include_seen else seen)
            expected = {bundle.item_ids[item]: scores[item] for item in eligible}
            assert scored(reply).keys() == expected.keys()
            # In float32, rounding may flip a near-tie in the router. Stale codes would differ far more often.
            self.done["equal" if scored(reply) == pytest.approx(expected, abs=1e-4) else "flipped"] += 1

    def check_everything(self):
        status = self.client.get_model()
        assert (status.model_version, status.previous_model_version) == (
            self.reference.model,
            self.reference.previous,
        )
        assert (status.canary_version, status.canary_share) == self.reference.canary
        for user in USERS:
            found, token = [], None
            while token != "":
                page = self.client.get_history(user, page_size=1000, page_token=token or "")
                found, token = found + page.events, page.next_page_token
            expected = self.reference.history(user)
            assert [(e.event_id, e.item_id) for e in found] == [(e.event_id, e.item_id) for e in expected]
            self.check_user(user)


@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
def test_every_answer_and_history_equals_the_reference(kind, tmp_path):
    with ExitStack() as stack:
        store = tmp_path / "store" if kind == "sqlite" else fresh(stack.enter_context(Valkey()).url)
        trial = Trial(f"{kind}/{os.environ.get('FUZZ_SEED', 0)}", tmp_path, store)
        stack.callback(lambda: trial.server.kill())
        for _ in range(int(os.environ.get("TRIAL_KILLS", 1000 if LONG else 6))):
            for _ in range(25):
                trial.step()
            trial.kill()
    assert all(
        trial.done[name] for name in ("evictions", "loads", *(method.__name__ for method in OPERATIONS))
    )
    assert trial.done["flipped"] <= trial.done["equal"] // 1000
    operations = sum(trial.done[method.__name__] for method in OPERATIONS)
    record(f"random-{kind}", operations=operations, **trial.done)
