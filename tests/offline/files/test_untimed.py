import json
from contextlib import closing

import pytest
from click.testing import CliRunner

from ckv.ingest import ingest
from ckv_models.errors import InputError
from ckv_offline.files.event_file import read_events
from ckv_store.base import open_store


@pytest.fixture
def load(log, tmp_path):
    def load(items, *flags):
        """Ingests a file of Ann's items, and returns all that the store then has for her."""
        log.write("user,item\n" + "".join(f"ann,{item}\n" for item in items))
        arguments = [str(log.path), "--store", str(tmp_path / "store"), "--json", *flags]
        load.counts = json.loads(CliRunner().invoke(ingest, arguments, catch_exceptions=False).stdout)
        with closing(open_store(tmp_path / "store")) as store:
            return "".join(entry.item_id for entry in store.history("ann", 99))

    return load


@pytest.mark.parametrize("tuesday", ["ca", "a"])
def test_a_repeat_in_the_next_days_file_is_asked_about_and_then_kept_once(load, tuesday):
    load("ab")
    with pytest.raises(InputError, match="pass --repeats keep if this file's events are all new"):
        load(tuesday)
    assert load("ab") == "ab"
    assert load(tuesday, "--repeats", "keep") == "ab" + tuesday
    assert load(tuesday) == load(tuesday, "--repeats", "keep") == load("ab") == "ab" + tuesday


def test_an_overlap_can_be_skipped(load):
    load("ab")
    assert load("bc", "--repeats", "skip") == load("bc") == "abc"


def test_new_items_and_a_longer_export_need_no_flag(load):
    load("ab")
    assert load("aba") == "aba"
    assert load("cd") == "abacd"


def test_files_that_a_store_does_not_remember_can_be_loaded_again(load, log, tmp_path):
    with closing(open_store(tmp_path / "store")) as store:
        for item in "abc":
            with read_events(log.write(f"user,item\nann,{item}\n").path) as file:
                store.append(next(file.events(9)))
    assert load("d") == load("b") == load("c") == "abcd"
