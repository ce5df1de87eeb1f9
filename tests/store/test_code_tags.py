"""Whoever shares a store, or its continuation, agrees on the tags of saved codes. Nobody else does."""

from contextlib import closing

import pytest

from ckv_store.backup import back_up, restore
from ckv_store.base import open_store
from ckv_store.code_tags import CodeTagger
from ckv_store.migrate import migrate
from valkey_harness import fresh


def tagged_by(location):
    with closing(open_store(location)) as store:
        return store.code_tagger.attach(b"codes", "user", "model")


@pytest.mark.parametrize("body", [b"", b"codes" * 9])
def test_any_flipped_bit_or_cut_is_found(body):
    tagger = CodeTagger(b"key")
    data = tagger.attach(body, "ab", "c")
    assert tagger.check(data, "ab", "c") == body
    flipped = [(int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    for damaged in (*flipped, *(data[:length] for length in range(len(data))), data + b"\0"):
        assert tagger.check(damaged, "ab", "c") is None
    for names in (("a", "bc"), ("c", "ab"), ("abc",), ("ab", "c", "")):
        assert tagger.check(data, *names) is None


def test_the_key_outlives_a_restart_a_restore_and_a_migration(directory, standalone, tmp_path):
    ours, url = tagged_by(directory), fresh(standalone.url)
    back_up(directory, tmp_path / "backup")
    restore(tmp_path / "backup", tmp_path / "restored", replace=False)
    migrate(directory, url)
    assert {tagged_by(each) for each in (directory, tmp_path / "restored", url, url)} == {ours}
    assert len({ours, tagged_by(tmp_path / "other"), tagged_by(fresh(standalone.url))}) == 3
