"""The two promises: what a release stored still opens and answers alike, and none of its names has gone."""

import json

import pytest
import safetensors.torch
import torch

from ckv_models.sequence import SequenceModel
from ckv_vllm.exported import SECTION, Description
from releases import answers, names
from releases.frozen import MOST_BYTES, SETS, recorded, unpack
from service_harness import ckv

each_release = pytest.mark.parametrize("release", SETS, ids=lambda path: path.name)


def differences(then, now, path=""):
    """A later release may add keys. Numbers may differ by rounding."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from (
                differences(value, now[key], f"{path}.{key}") if key in now else [f"{path}.{key} is gone"]
            )
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for place, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}[{place}]")
    elif now != (pytest.approx(then, abs=1e-4) if isinstance(then, float) else then):
        yield f"{path} was {then!r}, and is {now!r}"


def test_the_comparison_sees_each_kind_of_change():
    then = {"a": [1.0, "x"], "b": {"c": None}}
    assert not list(differences(then, {"a": [1.00001, "x"], "b": {"c": None, "new": 1}}))
    for now in ({"a": [1.01, "x"]}, {"a": [1.0]}, {"a": [1.0, "y"]}, {"b": {}}, {"b": None}):
        assert len(list(differences(then, then | now))) == 1


def test_the_first_release_is_frozen_and_every_set_is_small():
    assert "694eb53" in [release.name for release in SETS]
    assert max(sum(file.stat().st_size for file in release.iterdir()) for release in SETS) < MOST_BYTES


@pytest.mark.parametrize(
    ("release", "fixture"),
    [pytest.param(r, name, id=f"{r.name}-{name}") for r in SETS for name in recorded(r, "answers")],
)
def test_what_a_release_stored_gives_the_answers_that_it_gave(release, fixture, tmp_path):
    now = answers.questions(unpack(release, tmp_path))[fixture]()
    assert list(differences(recorded(release, "answers")[fixture], now)) == []


@each_release
def test_a_releases_vllm_export_passes_its_checksum_and_scores_as_its_bundle_did(release, tmp_path):
    """The tests that need vLLM load it there too."""
    export = unpack(release, tmp_path) / "vllm"
    description = Description.read(json.loads((export / "config.json").read_text())[SECTION])
    description.check(weights := safetensors.torch.load_file(export / "model.safetensors"))
    model = SequenceModel(description.model).eval().requires_grad_(False)
    model.load_state_dict(weights)
    item_ids = json.loads((export / "items.json").read_text())
    history = torch.tensor([[item_ids.index(item) for item in answers.history_in(export)[0]]])
    scores = dict(zip(item_ids, (model.item_vectors @ model(history)[0, -1]).tolist(), strict=True))
    assert (
        list(differences(recorded(release, "answers")["bundles/sasrec"]["served"]["stepped"], scores)) == []
    )


@each_release
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.long] * (kind == "slow_reports")) for kind in names.KINDS]
)
def test_no_name_of_a_release_has_gone(release, kind, tmp_path):
    now = set(names.KINDS[kind](unpack(release, tmp_path)))
    assert [name for name in recorded(release, "names")[kind] if name not in now] == []


UNSET = {  # Values for the settings that a release's bundles left as None, which TOML cannot write.
    "until": "1702000000",
    "include_seen": True,
    "budget": 0.5,
    "epoch_impressions": 500,
    "windows": [12, 24],
    "history": 48,
    "own_new_items": False,
    "visits": False,
    "target_types": [],
    "retire_days": 10_000.0,
    "non_clicks": False,
    "hold_level": False,
}


@each_release
@pytest.mark.parametrize(("bundle", "log"), [("sasrec", "events.csv"), ("click-twin", "clicks.csv")])
def test_a_config_file_may_give_every_setting_of_a_release(release, bundle, log, tmp_path):
    unpack(release, tmp_path)
    settings = recorded(release, "answers")[f"bundles/{bundle}"]["inspect"]["training"]["full"]["settings"]
    settings |= {name: value for name, value in UNSET.items() if name in settings} | {"epochs": 1}
    methods, _ = settings.pop("methods"), settings.pop("codes")
    lines = [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
    lines += ["codes = [{keys = {private = 1}, values = {stages = 2, pool_size = 16}}]", "[methods]"]
    lines += [f"{name} = {json.dumps(value)}" for name, value in methods.items()]
    (tmp_path / "all.toml").write_text("\n".join(lines))
    made = ckv("train", tmp_path / log, "--config", tmp_path / "all.toml", "--out", tmp_path / "model")
    assert list(differences(settings, made["training"]["collective"]["settings"])) == []
