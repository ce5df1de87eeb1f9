"""A plan is read whole and as it was meant, or refused in one short line."""

import copy
import json
from dataclasses import asdict, replace

import pytest

from ckv_models.config import LayerCode
from ckv_models.errors import InputError
from ckv_offline.compression.plan import Plan, plan_document, read_plan
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings
from damage import DAMAGES, obeying_permissions
from engine_harness import MIXED, SHARED, bundle_of
from fuzzing import mutated, rounds, unhurried

BUNDLE = bundle_of("sasrec", "full", width=8)
PLAN = plan_document(Plan(MIXED), BUNDLE.version, "a test")
BAND = {"methods.high_band": 0.1}
VALUES = [
    None,
    True,
    0,
    1,
    -1,
    2,
    16,
    16385,
    1.0,
    float("nan"),
    10**400,
    "",
    "1",
    "linear",
    "\ud800\n\x1b[2J",
]
VALUES += ["x" * 5000, [], [[]], [1, 2, 3], {}, {"keys": {}}, {"stages": 1}, asdict(SHARED[0])]


@pytest.fixture
def path(tmp_path):
    (file := tmp_path / "plan.json").write_text(json.dumps(PLAN, indent=2))
    return file


def read(path):
    """None if it is refused."""
    try:
        return read_plan(path, BUNDLE).codes
    except InputError as error:
        message = str(error).replace(str(path), "", 1)
        assert message != str(error) and len(message) < 300 and message.isprintable()
        return None


def edited(rng, value):
    """With one value somewhere in it replaced, dropped or added."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(VALUES)
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    key = "codes" if isinstance(value, dict) and "codes" in value and rng.random() < 0.7 else key
    if (chance := rng.random()) < 0.1:
        del value[key]
    elif chance < 0.2 and isinstance(value, dict):
        value[str(rng.choice(VALUES))] = value[key]
    else:
        value[key] = edited(rng, value[key])
    return value


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_plan_is_refused(path, damage):
    DAMAGES[damage](path)
    with obeying_permissions():
        assert read(path) == (MIXED if damage == "read-only" else None)


@unhurried
def test_mutated_plans_are_refused_or_fit_the_model(path, caplog):
    caplog.set_level("ERROR")
    accepted = 0
    for rng in rounds("plans", 700):
        plan = plan_document(rng.choice([Plan(MIXED), Plan(SHARED, BAND)]), BUNDLE.version, "a test")
        for _ in range(edits := rng.choice([0, 1, 1, 2])):
            plan = edited(rng, plan)
        data = json.dumps(plan).encode()
        path.write_bytes(data if edits else mutated(rng, data))
        if codes := read(path):
            assert replace(BUNDLE.config, codes=codes).codes
            accepted += 1
    assert accepted > 20


def with_code(**fields):
    return json.dumps(PLAN | {"codes": [PLAN["codes"][0] | fields, *PLAN["codes"][1:]]})


def with_settings(settings):
    return json.dumps(PLAN | {"format_version": 2, "settings": settings})


def test_only_a_plan_with_settings_needs_version_2_and_they_lie_over_the_config_file(path):
    assert PLAN["format_version"] == 1 and "settings" not in PLAN
    document = plan_document(Plan(SHARED, BAND), BUNDLE.version, "a test")
    assert document["format_version"] == 2
    path.write_text(json.dumps(document))
    settings = read_plan(path, BUNDLE).applied(Settings(seed=7, methods=Methods(structure=0.5, high_band=9)))
    assert (settings.seed, settings.methods) == (7, Methods(structure=0.5, high_band=0.1))
    assert tuple(map(LayerCode.from_dict, settings.codes)) == SHARED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_code(keys={"private": 16}), "more private values than the width"),
        (with_code(router="x" * 5000), "layer 1.*router must be"),
        (with_code(**{"\x1b[2J\n": 1}), "layer 1"),
        (with_code(keys=[1]), "layer 1"),
        (json.dumps(PLAN | {"codes": {}}), "list of codes"),
        (json.dumps(PLAN | {"format_version": "\n" * 5000}), "no valid format_version"),
        (json.dumps(PLAN | {"format_version": 10**400}), "no valid format_version"),
        (json.dumps(PLAN | {"format_version": 3}), "upgrade"),
        (json.dumps(PLAN | {"settings": BAND}), "format_version must be 2"),
        (with_settings([1]), "as an object"),
        (with_settings({"width\x1b": 8}), "plans cannot carry: width"),
        (with_settings({"methods.high_band": "x" * 5000}), "high_band must be a number"),
        (with_settings({"methods.high_band": 10**400}), "bad setting"),
        (json.dumps(PLAN) + " " * (1 << 20) + "rubbish", "over 1 MiB"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(15),
)
def test_what_is_wrong_is_named(path, text, message):
    path.write_text(text)
    assert read(path) is None
    with pytest.raises(InputError, match=message):
        read_plan(path, BUNDLE)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_may_be_saved_by_an_editor(path, encoding):
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert read(path) == MIXED
