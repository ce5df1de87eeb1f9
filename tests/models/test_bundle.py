import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from ckv_models.bundle import Bundle
from ckv_models.config import ModelConfig, choose_codes
from ckv_models.errors import InputError
from ckv_models.rules import Rules
from ckv_models.synthetic import random_bundle
from offline_logs import same_weights

FILES = ("bundle.json", "items.json", "weights.safetensors")


def bundle_of(seed=0, kind="sasrec"):
    config = ModelConfig(4, kind, width=8, layers=1, window=4)
    bundle = random_bundle(replace(config, codes=choose_codes(config, "default")), seed)
    rules = Rules(True, ("buy",), "rating", 3.5)
    return replace(bundle, item_ids=["007", "7", "NA", 'é"\n'], rules=rules, training={"events": "x"})


@pytest.fixture
def saved(tmp_path):
    bundle_of().save(tmp_path / "b")
    return tmp_path / "b"


def reseal(path, change=lambda manifest: None):
    """Makes the checksums right again, as ckv_models/bundle.py defines them."""
    manifest = json.loads((path / "bundle.json").read_text())
    manifest["sha256"] = {name: hashlib.sha256((path / name).read_bytes()).hexdigest() for name in FILES[1:]}
    change(manifest)
    del manifest["model_version"]
    version = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()[:16]
    (path / "bundle.json").write_text(json.dumps({**manifest, "model_version": version}))


@pytest.mark.parametrize("kind", ["sasrec", "hstu"])
def test_a_bundle_comes_back_whole(tmp_path, kind):
    bundle = bundle_of(kind=kind)
    bundle.save(tmp_path / "b")
    loaded = Bundle.load(tmp_path / "b")
    assert same_weights(loaded, bundle) and loaded.popularity.equal(bundle.popularity)
    for name in ("config", "item_ids", "rules", "training", "version"):
        assert getattr(loaded, name) == getattr(bundle, name)
    assert Rules.peek(tmp_path / "b") == bundle.rules


def test_the_version_follows_weights_items_and_rules():
    bundle = bundle_of()
    others = [bundle_of(1), replace(bundle, item_ids=list("abcd")), replace(bundle, rules=Rules())]
    assert bundle_of().version == bundle.version
    assert len({b.version for b in (bundle, *others)}) == 4


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["missing", "empty", "cut", "flipped"])
def test_damage_to_any_file_is_found_and_named(saved, name, damage):
    content = bytearray((saved / name).read_bytes())
    content[-6] ^= 1
    (saved / name).unlink()
    if damage != "missing":
        (saved / name).write_bytes({"empty": b"", "cut": content[:10], "flipped": content}[damage])
    with pytest.raises(InputError, match=name):
        Bundle.load(saved)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda tensors: tensors["popularity"].fill_(torch.nan), "popularity holds values out of range"),
        (lambda tensors: tensors["layers.0.keys.step"].zero_(), "step holds values out of range"),
        (lambda tensors: tensors.pop("norm.bias"), "norm.bias is missing"),
        (lambda tensors: tensors.update(popularity=torch.ones(5)), "wrong shape or type"),
        (lambda tensors: tensors.update(popularity=torch.ones(4).half()), "wrong shape or type"),
    ],
)
def test_wrong_tensors_are_refused_even_with_right_checksums(saved, change, message):
    tensors = safetensors.torch.load((saved / "weights.safetensors").read_bytes())
    change(tensors)
    (saved / "weights.safetensors").write_bytes(safetensors.torch.save(tensors))
    reseal(saved)
    with pytest.raises(InputError, match=message):
        Bundle.load(saved)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda manifest: manifest.update(format_version=99), "upgrade collectivekv"),
        (lambda manifest: manifest.update(format="other"), "does not describe a CollectiveKV model"),
        (lambda manifest: manifest.pop("rules"), "damaged"),
        (lambda manifest: manifest["model"].update(heads=3), "multiple of heads"),
        (lambda manifest: manifest["model"].update(items=5), "does not list 5 distinct ids"),
    ],
)
def test_a_wrong_manifest_is_refused(saved, change, message):
    reseal(saved, change)
    with pytest.raises(InputError, match=message):
        Bundle.load(saved)


@pytest.mark.parametrize("step", ["write", "rename"])
def test_a_failed_save_leaves_the_old_bundle_and_nothing_else(saved, monkeypatch, step):
    rename = Path.rename

    def fail(*_):
        raise OSError(28, "No space left on device")

    if step == "write":
        monkeypatch.setattr(os, "fsync", fail)
    else:
        monkeypatch.setattr(
            Path, "rename", lambda old, new: fail() if old.suffix == ".partial" else rename(old, new)
        )
    for path in (saved, saved.with_name("new")):
        with pytest.raises(InputError, match="No space left"):
            bundle_of(1).save(path)
    assert Bundle.load(saved).version == bundle_of().version
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_replaces_a_bundle_but_nothing_else(saved):
    bundle_of(1).save(saved)
    assert Bundle.load(saved).version == bundle_of(1).version
    (saved / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="something other than a model bundle"):
        bundle_of().save(saved)
    assert (saved / "notes.txt").read_text() == "mine"
