"""`ckv export`, in an environment without vLLM. `make test-vllm` loads what it writes."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

from ckv.main import cli
from ckv_models.config import ClickConfig, ModelConfig
from ckv_models.errors import InputError
from ckv_models.synthetic import random_bundle
from ckv_vllm.exported import SECTION, Description, export
from engine_harness import bundle_of


def run(bundle, tmp_path):
    bundle.save(tmp_path / "bundle")
    arguments = ["export", str(tmp_path / "bundle"), "--format", "vllm", "--out", str(tmp_path / "out")]
    return json.loads(CliRunner().invoke(cli, [*arguments, "--json"], catch_exceptions=False).stdout)


def read(path):
    section = json.loads((path / "config.json").read_bytes())[SECTION]
    return section, safetensors.torch.load_file(path / "model.safetensors")


@pytest.mark.parametrize("code", ["default", "shared", "full"])
def test_an_export_holds_the_whole_model_and_its_items(code, tmp_path):
    bundle = bundle_of("sasrec", code)
    bundle = replace(bundle, item_ids=["007", "7", "NA", "a b\n", *bundle.item_ids[4:]])
    result = run(bundle, tmp_path)
    assert result["model_version"] == bundle.version and result["max_events"] == 16_384
    assert result["kv"] == ("full" if code == "full" else "collective")
    assert json.loads((tmp_path / "out/items.json").read_bytes()) == bundle.item_ids
    section, weights = read(tmp_path / "out")
    description = Description.read(section)
    description.check(weights)
    assert (section["format_version"], description.model) == (1, bundle.config)
    torch.testing.assert_close(weights, dict(bundle.model.state_dict()), rtol=0, atol=0)
    for slopes, block in zip(description.slopes, bundle.model.blocks, strict=True):
        assert slopes == (-block.lag_bias()[-2]).tolist()


def test_other_kinds_of_model_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"only SASRec .* HSTU"):
        run(bundle_of("hstu", "default"), tmp_path)
    with pytest.raises(InputError, match="click model"):
        run(random_bundle(ModelConfig(20, "sim", 16, 1, click=ClickConfig())), tmp_path)
    assert not (tmp_path / "out").exists()


def test_only_an_earlier_export_is_replaced(tmp_path):
    out = tmp_path / "out"
    export(bundle_of("sasrec", "full"), out)
    export(bundle := bundle_of("sasrec", "default"), out)
    assert read(out)[0]["model_version"] == bundle.version and len(list(out.iterdir())) == 3
    (out / "config.json").write_text('{"model_type": "llama"}')
    bundle.save(tmp_path / "bundle")
    for path in out, out / "config.json", tmp_path / "bundle":
        with pytest.raises(InputError, match="something other than an exported model"):
            export(bundle, path)
    assert "llama" in (out / "config.json").read_text()


def test_other_weights_a_newer_format_and_damage_are_refused(tmp_path):
    export(bundle_of("sasrec", "default"), tmp_path)
    section, weights = read(tmp_path)
    with pytest.raises(InputError, match="checksum"):
        Description.read(section).check(weights | {"norm.bias": weights["norm.bias"] + 1})
    causes = {"upgrade": section | {"format_version": 2}, "damaged": section | {"model": {}}, "export": None}
    for cause, changed in causes.items():
        with pytest.raises(InputError, match=cause):
            Description.read(changed)


def test_a_history_head_is_left_out_with_a_warning(tmp_path, caplog):
    bundle = random_bundle(ModelConfig(30, width=16, window=4, head="history", history=8, visits=True))
    written = export(bundle, tmp_path)
    assert "the transformer alone" in caplog.text
    section = json.loads((tmp_path / "config.json").read_text())[SECTION]
    assert Description.read(section).model == ModelConfig(30, width=16, window=4)
    assert section["model_version"] == written.version != bundle.version
    assert written.model.item_vectors.equal(bundle.model.item_vectors)
