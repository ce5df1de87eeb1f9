"""Each of the embedded store's files, damaged in each way: right answers, or a refusal and a failed probe."""

import logging
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime

import apsw
import pytest
from click.testing import CliRunner

from ckv.main import cli
from ckv_store.backup import back_up, restore
from ckv_store.base import open_store
from ckv_store.embedded import checkpoints
from ckv_store.events import Event, ItemUpdate, Listing, PromptCodes, SavedCodes, StoreError
from damage import DAMAGES, fill_page, flip_page, obeying_permissions, pages

USERS = [f"user-{n}" for n in range(8)]
EVENT_FILES = [f"events.sqlite{suffix}" for suffix in ("", "-wal", "-shm", "-commits")]
CACHES = [f"{name}.sqlite{suffix}" for name in ("codes", "prompt-codes") for suffix in ("", "-wal", "-shm")]
FILES = [*EVENT_FILES, *CACHES, "lock"]


@pytest.fixture(autouse=True)
def no_timed_checkpoints(monkeypatch):
    """So that the same bytes are damaged in every run."""
    monkeypatch.setattr(checkpoints, "_RETRY_SECONDS", 600)


class Ledger:
    """What a store has acknowledged. A refused write may have happened, so its user is no longer judged."""

    def __init__(self):
        self.rng, self.items, self.refusals = random.Random(0), {user: [] for user in USERS}, []

    def fill(self, store):
        """Leaves half in the database files, and half in their logs."""
        store.update_items([ItemUpdate("i", ("tag",), True)])
        for _ in range(2):
            store.delete_user("gone")
            for user in USERS:
                self.append(store, user, 20)
        assert not self.refusals

    def append(self, store, user, count):
        items = [f"{user}/{self.rng.random()}" for _ in range(count)]
        known = self.items.pop(user, None)
        store.append([Event(user, item, None, item) for item in items])
        if known is not None:
            self.items[user] = known + items
        store.save_codes([SavedCodes(user, 10**6, "m", user.encode() * 500)], 1 << 20)
        store.save_prompt_codes([PromptCodes(user, 2**61, "m", user.encode() * 500)], 1 << 20)

    def delete(self, store, user):
        self.items.pop(user, None)
        store.delete_user(user)
        self.items[user] = []
        assert store.load_codes([user], "m") == [None] and store.load_prompt_codes(user, "m") is None

    def read(self, store, user):
        store.load_codes([user], "m")  # Their own checksum judges them.
        found = [entry.item_id for entry in store.history(user, 999)]
        tail = [action.item_id for action in store.tail(user, 999, lambda *_: True).actions]
        assert found == tail == self.items.get(user, found)

    def read_shared(self, store):
        assert store.item_changes(0)[1] == {"i": Listing(("tag",), True)}
        assert store.erased_until("gone") is not None

    def use(self, store):
        """Every answer must be right, and if any call is refused the probe must fail."""
        steps = [
            *((self.read, user) for user in USERS),
            (self.append, USERS[0], 3),
            (self.delete, USERS[1]),
            (self.read_shared,),
            *((self.read, user) for user in USERS),
        ]
        before = len(self.refusals)
        for step, *arguments in steps:
            try:
                step(store, *arguments)
            except StoreError as error:
                self.refusals.append(str(error))
        if self.refusals[before:]:
            with pytest.raises(StoreError):
                store.ping()

    def reopen(self, directory):
        try:
            store = open_store(directory)
        except StoreError as error:
            self.refusals.append(str(error))
            return
        with closing(store):
            self.use(store)

    def judge(self, name):
        causes = ("damaged", "read-only", "removed", "lost", "cut to", "not a CollectiveKV", "denied")
        assert [text for text in self.refusals if not any(cause in text for cause in causes)] == []
        if name in CACHES or name == "events.sqlite-commits":
            assert not self.refusals


def killed(directory):
    """A copy of the files as a kill would leave them."""
    return shutil.copytree(directory, directory.with_name(f"{directory.name}-killed"))


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    directory, ledger = tmp_path_factory.mktemp("crashed") / "store", Ledger()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "_RETRY_SECONDS", 600)
        with closing(open_store(directory)) as store:
            ledger.fill(store)
            return killed(directory), ledger.items


@pytest.fixture
def ledger(crashed, directory):
    """That of a store in `directory`, whose process was killed."""
    shutil.copytree(crashed[0], directory)
    made = Ledger()
    made.rng, made.items = random.Random(1), dict(crashed[1])
    return made


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", FILES)
def test_damage_before_a_start(ledger, directory, name, damage):
    DAMAGES[damage](directory / name)
    with obeying_permissions():
        ledger.reopen(directory)
        ledger.reopen(directory)
    ledger.judge(name)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (name, damage)
        for name in FILES
        for damage in DAMAGES
        # It is mapped into memory, so changing its bytes may end the process: the server's test does that.
        if not name.endswith("-shm") or damage in ("removed", "read-only")
    ],
)
def test_damage_while_in_use(ledger, directory, name, damage):
    with obeying_permissions():
        with closing(open_store(directory)) as store, ThreadPoolExecutor(1) as other:
            ledger.append(store, USERS[2], 3)
            DAMAGES[damage](directory / name)
            other.submit(ledger.use, store).result()  # It opens the files anew, and has cached nothing.
            ledger.use(store)
            after_a_kill, acknowledged = killed(directory), dict(ledger.items)
        ledger.reopen(directory)
        ledger.items = acknowledged
        ledger.reopen(after_a_kill)
    ledger.judge(name)


@pytest.mark.parametrize("name", ["events.sqlite", "codes.sqlite"])
def test_any_one_page_flipped(ledger, directory, name, caplog):
    open_store(directory).close()
    acknowledged = dict(ledger.items)
    for page in range(pages(directory / name)):
        flip_page((copy := shutil.copytree(directory, directory.with_name(str(page)))) / name, page)
        ledger.items = dict(acknowledged)
        ledger.reopen(copy)
    ledger.judge(name)
    assert ledger.refusals or "discarding" in caplog.text


@pytest.mark.parametrize("replaced", [False, True])
def test_a_store_that_vanishes_acknowledges_nothing(store, directory, replaced):
    store.append([Event("u", "a")])
    shutil.rmtree(directory)
    if replaced:
        open_store(directory).close()
    writes = (
        lambda: store.append([Event("u", "b")]),
        lambda: store.delete_user("u"),
        lambda: store.update_items([ItemUpdate("a", hidden=True)]),
        lambda: store.put_bundle("v", b""),
        store.ping,
    )
    for write in writes:
        with pytest.raises(StoreError, match="removed or replaced"):
            write()
    assert directory.exists() == replaced


def test_a_log_that_lost_its_end_is_refused_until_the_loss_is_accepted(ledger, directory):
    DAMAGES["halved"](directory / "events.sqlite-wal")
    with pytest.raises(StoreError, match=r"lost its newest writes.*remove .*events\.sqlite-commits"):
        open_store(directory)
    assert (directory / "events.sqlite-wal").exists()
    (directory / "events.sqlite-commits").unlink()
    with closing(open_store(directory)) as store:
        assert [len(store.history(user, 99)) for user in (USERS[0], USERS[-1])] == [40, 20]


def test_only_a_new_store_is_announced_and_many_may_make_it_at_once(directory, caplog):
    with caplog.at_level(logging.WARNING), ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(open_store, [directory] * 4))
    assert len({store.mark("u") for store in stores}) == 1
    for store in stores:
        store.close()
    assert caplog.messages == [f"{directory} held no store, so a new, empty one was made there"]


def test_a_damaged_cache_stops_neither_deletion_nor_expiry_in_any_process(ledger, directory, caplog):
    open_store(directory).close()
    fill_page(directory / "codes.sqlite", 1, 0xFF)
    with closing(open_store(directory)) as first, closing(open_store(directory)) as second:
        assert first.delete_events(USERS[0], ledger.items[USERS[0]][:1]) == (1, True)
        second.save_codes([SavedCodes(USERS[1], 10**6, "m", b"new codes")], 1 << 20)
        assert first.load_codes([USERS[1]], "m") == [b"new codes"]
        assert first.delete_user(USERS[1]) and second.load_codes([USERS[1]], "m") == [None]
        assert sum(second.expire(2**61, 0)) == 7 * 40 - 1
    assert caplog.text.count("discarding") == 1


def test_codes_are_not_read_from_a_file_that_another_process_discarded(ledger, directory):
    with closing(open_store(directory)) as first, closing(open_store(directory)) as second:
        assert second.load_prompt_codes(USERS[0], "m")
        (directory / "prompt-codes.sqlite").unlink()
        first.delete_user(USERS[0])
        assert second.load_prompt_codes(USERS[0], "m") is None


def test_a_callers_mistake_is_not_taken_for_damage(store):
    with pytest.raises(StoreError):
        store.append([Event("u", "a", 1.5)])
    store.ping()


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_backup_is_refused_and_changes_nothing(ledger, directory, tmp_path, damage):
    back_up(directory, backup := tmp_path / "backup")
    DAMAGES[damage](backup)
    with obeying_permissions():
        if damage == "read-only":
            restore(backup, directory, replace=True)
        else:
            with pytest.raises(StoreError, match=r"damaged|not a file"):
                restore(backup, directory, replace=True)
    ledger.reopen(directory)
    assert not ledger.refusals


def test_one_changed_letter_in_a_backup_is_found(ledger, directory, tmp_path):
    back_up(directory, backup := tmp_path / "backup")
    backup.write_bytes(backup.read_bytes().replace(b'["tag"]', b'["tog"]'))
    with pytest.raises(StoreError, match="damaged"):
        restore(backup, tmp_path / "new", replace=False)


def test_a_backup_of_a_damaged_store_fails_and_leaves_no_file(ledger, directory, tmp_path):
    back_up(directory, tmp_path / "good")
    good = (tmp_path / "good").read_bytes()
    with closing(apsw.Connection(str(directory / "events.sqlite"))) as connection:
        roots = connection.execute("SELECT rootpage FROM sqlite_schema").get
    for root in roots:
        copy = shutil.copytree(directory, tmp_path / "copies" / str(root))
        fill_page(copy / "events.sqlite", root - 1, 0xFF)
        with pytest.raises(StoreError, match="damaged"):
            back_up(copy, tmp_path / "bad")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copies", "good", "store"]
    assert (tmp_path / "good").read_bytes() == good


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", EVENT_FILES[:2])
def test_a_restore_mends_any_store_and_keeps_its_deletions_or_says_so(
    ledger, directory, tmp_path, name, damage
):
    back_up(directory, tmp_path / "backup")
    with closing(open_store(directory)) as store:
        received = store.history(USERS[-1], 99)[-1].time
        with closing(apsw.Connection(str(directory / "events.sqlite"))) as reader, reader:
            if name.endswith("-wal"):  # A reader keeps the deletion in the log.
                reader.execute("SELECT count(*) FROM events").fetchall()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(checkpoints, "_WIPE_PAUSES", (0,))
                store.delete_user(USERS[3])
            broken = killed(directory)
    DAMAGES[damage](broken / name)
    with obeying_permissions():
        result = restore(tmp_path / "backup", broken, replace=True)
    if result["users_deleted_since"]:
        ledger.items[USERS[3]] = []
    else:
        assert 0 <= received / 1e6 - datetime.fromisoformat(result["deletions_unknown_since"]).timestamp() < 1
    ledger.reopen(broken)
    assert not ledger.refusals


def test_the_command_says_which_deletions_to_repeat(ledger, directory, tmp_path):
    back_up(directory, tmp_path / "backup")
    arguments = ["store", "restore", str(tmp_path / "backup"), "--store", str(directory), "--replace"]
    assert CliRunner().invoke(cli, arguments, catch_exceptions=False).stderr == ""
    fill_page(directory / "events.sqlite", 0, 0xFF)
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert result.stdout == "Restored 320 events of 8 users\n"
    assert "Repeat every deletion of a user or an event made since 20" in result.stderr
