"""A damaged checkpoint or bundle is never taken for a sound one."""

import pytest
import torch

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.training.checkpoint import Checkpoint
from damage import DAMAGES, obeying_permissions
from engine_harness import bundle_of


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_ignored_and_replaced(tmp_path, damage):
    checkpoint, weights = Checkpoint(path := tmp_path / "phase.safetensors", {}), torch.arange(9999.0)
    checkpoint.save({"weights": weights}, {"epoch": 1})
    DAMAGES[damage](path)
    with obeying_permissions():
        found = checkpoint.load()
        assert found[0]["weights"].equal(weights) if damage == "read-only" else found is None
        checkpoint.save({"weights": weights}, {"epoch": 2})
        assert checkpoint.load()[1] == {"epoch": 2}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["bundle.json", "items.json", "weights.safetensors"])
def test_a_damaged_bundle_is_refused_by_the_name_of_its_file(tmp_path, name, damage):
    (bundle := bundle_of("sasrec", "full")).save(path := tmp_path / "bundle")
    DAMAGES[damage](path / name)
    with obeying_permissions():
        if damage == "read-only":
            assert Bundle.load(path).version == bundle.version
        else:
            with pytest.raises(InputError, match=name):
                Bundle.load(path)


def test_a_run_that_cannot_resume_says_why(tmp_path, caplog):
    job, path = {"events": "a", "width": 8}, tmp_path / "phase.safetensors"
    assert Checkpoint(path, job).load() is None and not caplog.text
    Checkpoint(path, job).save({"weights": torch.ones(9)}, {})
    for change, why in (
        ({"events": "b"}, "the events have changed"),
        ({"width": 16}, "width was 8 and is 16"),
    ):
        assert Checkpoint(path, job | change).load() is None and why in caplog.text
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    assert Checkpoint(path, job).load() is None and "it is damaged" in caplog.text
