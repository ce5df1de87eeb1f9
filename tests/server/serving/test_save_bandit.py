"""`--save-policy bandit`: it learns where a save spares a rebuild, and changes nothing but the work done."""

import random

import pytest

from ckv_loadtest.ablations.site import new_site
from ckv_server.engine.footprint import footprint
from ckv_server.serving import save_bandit
from ckv_server.serving.save_bandit import SaveBandit
from ckv_store.events import Event
from service_harness import small_bundle


def shares_saved(needed, later=1, bandit=None, evictions=4000):
    """A rebuild costs 20 saves. One follows a skip, `later` events on, with the chance `needed(behind)`."""
    bandit, rng, saved = bandit or SaveBandit(str.encode), random.Random(0), {2: [], 24: []}
    bandit.saving.add(1, 1)
    for user in map(str, range(evictions)):
        bandit.note_saved(user, 100)
        behind = rng.choice([*saved])
        saved[behind].append(bandit.worth_saving(user, 100 + behind))
        if not saved[behind][-1] and rng.random() < needed(behind):
            bandit.note_rebuild(user, 100 + behind + later, 20)
    return [sum(choices[-500:]) / 500 for choices in saved.values()]


@pytest.mark.parametrize(
    ("needed", "later", "shares"),
    [
        (lambda behind: 0.5 * (behind > 16), 1, [0, 1]),
        (lambda _: 0.5, 1, [1, 1]),
        (lambda _: 0, 1, [0, 0]),
        (lambda _: 0.5, 33, [0, 0]),  # Saved codes would have been too far behind as well.
    ],
)
def test_it_saves_where_that_pays_and_nowhere_else(needed, later, shares):
    assert shares_saved(needed, later) == pytest.approx(shares, abs=0.05)


def test_it_follows_a_change_in_the_traffic():
    shares_saved(lambda _: 0.5, bandit=(bandit := SaveBandit(str.encode)))
    assert max(shares_saved(lambda _: 0, bandit=bandit, evictions=12_000)) < 0.1


def test_it_remembers_only_so_many_users_and_saves_the_rest(monkeypatch):
    monkeypatch.setattr(save_bandit, "_MOST_USERS", 10)
    shares_saved(lambda _: 0, bandit=(bandit := SaveBandit(str.encode)))
    assert len(bandit._users) == 10 and bandit.worth_saving("0", 102)


def test_skips_change_no_reply_and_a_deleted_user_is_forgotten():
    bundle, rng = small_bundle(items=60, window=6), random.Random(0)
    size = footprint(bundle.model)
    room = size.pool_bytes + 2 * size.resident_bytes_per_user
    with new_site(bundle, room, "bandit") as ours, new_site(bundle, room) as control:
        for step in range(80):
            user, count = f"u{step % 8}", 40 if step < 8 else 3
            events = [Event(user, f"item-{rng.randrange(60)}", 1 + step) for _ in range(count)]
            assert ours.ask(user, events).scores == pytest.approx(control.ask(user, events).scores, abs=1e-4)
            ours.saver.flush()
        assert (
            ours.count("saved_codes", result="skipped") > 0 == control.count("saved_codes", result="skipped")
        )
        ours.store.delete_user("u0")
        ours.scheduler.follow_deletions(lambda action: action())
        assert set(ours.saver.bandit._users) == {ours.store.mark(f"u{n}") for n in range(1, 8)}
