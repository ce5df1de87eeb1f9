"""A released store stays at its format version until an item gets a title or a vector."""

from contextlib import closing

import apsw
import pytest

from ckv_offline.files.catalogue import read_catalogue
from ckv_store.backup import back_up, restore
from ckv_store.base import open_store
from ckv_store.events import ItemUpdate, Listing
from ckv_store.export import export_items
from ckv_store.items import pack_vector
from ckv_store.migrate import migrate
from releases.frozen import HERE, unpack
from releases.making import load_dump
from valkey_harness import Valkey

VECTOR = pack_vector([0.1, -2.5e-7, 3e30])


@pytest.fixture
def folder(tmp_path):
    return unpack(HERE / "694eb53", tmp_path)


def contents(location):
    with closing(open_store(location)) as store:
        return store.item_changes(0)[1], {user: store.history(user, 10**6) for user in store.user_ids()}


def upgrade(location, version):
    listings, histories = contents(location)
    with closing(open_store(location)) as store:
        store.update_items([ItemUpdate("new", ("a, b", 'c"|'), title="", vector=b"")])
        assert version() == 1
        store.update_items([ItemUpdate("007", title='A "title",\nin é', vector=VECTOR)])
        assert version() == 2
    listings |= {"new": Listing(("a, b", 'c"|')), "007": Listing(("é",), True, 'A "title",\nin é', VECTOR)}
    assert len(listings) > 60 and histories
    assert contents(location) == (listings, histories)
    return listings, histories


def test_sqlite_and_then_its_backup_its_export_and_its_move_keep_everything(folder):
    def version():
        with closing(apsw.Connection(str(folder / "store/events.sqlite"))) as connection:
            return connection.pragma("user_version")

    expected = upgrade(folder / "store", version)
    back_up(folder / "store", folder / "second")
    restore(folder / "second", folder / "restored", replace=False)
    assert contents(folder / "restored") == expected
    for name in ("items.csv", "items.parquet"):
        with (
            closing(open_store(folder / "store")) as store,
            closing(open_store(folder / f"{name}-store")) as new,
        ):
            export_items(store, folder / name)
            new.update_items(read_catalogue(folder / name))
            assert new.item_changes(0)[1] == expected[0]
    with Valkey() as server:
        migrate(folder / "store", server.url)
        assert contents(server.url) == expected
        assert int(server.ask("HGET", "ckv:{shared}:header", "version")) == 2


def test_valkey(folder):
    with Valkey() as server:
        load_dump(server, folder / "valkey.json")
        upgrade(server.url, lambda: int(server.ask("HGET", "ckv:{shared}:header", "version")))
