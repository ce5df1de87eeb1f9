"""A process that dies while it replaces a bundle."""

import shutil
from pathlib import Path

import pytest

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_models.rules import Rules
from engine_harness import bundle_of


def test_a_kill_between_the_two_renames_leaves_the_old_bundle_readable(tmp_path, monkeypatch):
    old, new, rename = bundle_of("sasrec", "full"), bundle_of("hstu", "full"), Path.rename
    old.save(tmp_path / "live" / "model[1]")

    def copy_what_a_kill_would_leave(source, target):
        if source.suffix == ".partial":
            shutil.copytree(tmp_path / "live", tmp_path / "killed")
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copy_what_a_kill_would_leave)
        new.save(tmp_path / "live" / "model[1]")
    path = tmp_path / "killed" / "model[1]"
    assert not path.exists()
    assert Bundle.load(path).version == old.version and Rules.peek(path) == old.rules
    with pytest.raises(InputError, match="does not exist"):
        Bundle.load(path.with_name("model1"))

    new.save(path)
    assert Bundle.load(path).version == new.version
    assert list(path.parent.iterdir()) == [path]
