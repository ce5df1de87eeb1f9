"""A plan is read whole and as it was meant, or refused in one short line."""

import copy
import json
from dataclasses import asdict, replace

import pytest

from ckv_models.config import LayerCode
from ckv_models.errors import InputError
from ckv_offline.compression.plan import plan_document, read_plan
from damage import DAMAGES, obeying_permissions
from engine_harness import MIXED, SHARED, bundle_of
from fuzzing import mutated, rounds, unhurried

BUNDLE = bundle_of("sasrec", "full", width=8)
PLAN = plan_document(MIXED, BUNDLE.version, "a test")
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
        return tuple(map(LayerCode.from_dict, read_plan(path, BUNDLE)))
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
    for rng in rounds(700):
        plan = plan_document(rng.choice([MIXED, SHARED]), BUNDLE.version, "a test")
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
        (json.dumps(PLAN | {"format_version": 2}), "upgrade"),
        (json.dumps(PLAN) + " " * (1 << 20) + "rubbish", "over 1 MiB"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(10),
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
