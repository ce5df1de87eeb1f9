"""Restarts, other models and settings, and what is refused at start-up."""

import json
import os
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from vllm import EngineArgs, ModelRegistry

from ckv_models.errors import InputError
from ckv_vllm import bench_peer
from ckv_vllm.limits import check_backend, check_connector_settings, check_model_settings
from releases.answers import history_in
from releases.frozen import SETS, recorded, unpack
from vllm_harness import SETTINGS, asking, engine_logprobs, gap, history, loaded, logprobs


def overlap_when_cold(vllm):
    """The mean share of our engine's top 10 that vLLM finds."""
    prompts = [history(1000 + n, 1 + 4 * n) for n in range(50)]
    shares = []
    for items, reply in zip(prompts, vllm.ask_all(prompts, asking(None)), strict=True):
        ours, theirs = (set(x.topk(10).indices.tolist()) for x in (engine_logprobs(items), logprobs(reply)))
        shares.append(len(ours & theirs) / 10)
    return np.mean(shares)


def test_cold_recommendations_equal_our_engines(site):
    assert overlap_when_cold(site.serve()) >= 0.99


def test_codes_outlast_a_restart_and_belong_to_one_bundle(site):
    items = history(30, 121)
    for user in "restarted", "swapped":
        site.serve().ask(user, items[:120])
    codes = site.saved("restarted", items).codes

    reply = site.serve("other").ask("swapped", items)
    assert reply.num_cached_tokens == 0 and gap(reply, engine_logprobs(items, model="other")) < 1e-3

    reply = site.serve(enable_prefix_caching=False).ask("restarted", items)
    assert reply.num_cached_tokens == 120 and gap(reply, engine_logprobs(items, codes)) < 1e-3


def test_the_default_precision_gives_equal_recommendations_cold_and_from_the_store(site):
    vllm, items = site.serve(dtype="auto", block_size=32), history(31, 121)
    assert str(vllm.llm.llm_engine.model_config.dtype) == "torch.float16"
    assert overlap_when_cold(vllm) >= 0.99
    vllm.ask("half", items[:120])
    vllm.forget()
    reply = vllm.ask("half", items)
    assert loaded(reply) and gap(reply, engine_logprobs(items)) < 1e-2


def test_shared_codes_and_linear_routers(site):
    vllm, items = site.serve("shared"), history(32, 91)
    vllm.ask("shared", items[:90])
    vllm.forget()
    reply, codes = vllm.ask("shared", items), vllm.saved("shared", items, "shared").codes
    assert loaded(reply) and gap(reply, engine_logprobs(items, codes[:-1], "shared")) < 1e-3
    assert gap(reply, engine_logprobs(items, model="shared")) < 1e-3


def test_a_full_cache_model_runs_only_without_the_connector(site):
    with pytest.raises(InputError, match="full cache"):
        site.serve("full")
    items = history(33, 130)
    reply = site.serve("full", kv_transfer_config=None).ask(None, items)
    assert gap(reply, engine_logprobs(items, model="full")) < 1e-3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"enforce_eager": False}, "--enforce-eager"),
        ({"tensor_parallel_size": 2}, "parallelism"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype"),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
    ],
)
def test_settings_that_could_give_wrong_codes_are_refused(site, settings, cause):
    from vllm.config import KVTransferConfig

    chosen = SETTINGS | {"kv_transfer_config": KVTransferConfig(**site.connector())} | settings
    with mock.patch.dict("os.environ"):
        config = EngineArgs(site.exported("default"), **chosen).create_engine_config()
    with pytest.raises(InputError, match=cause):
        check_model_settings(config)
        check_connector_settings(config)


def test_a_backend_that_ignores_alibi_is_refused(site):
    with (
        mock.patch("torch_platform.attention.TorchBackend.get_name", return_value="FLASHINFER"),
        pytest.raises(InputError, match="--attention-backend"),
    ):
        site.serve(max_num_seqs=2)


def test_flash_attention_is_refused_on_hopper_alone():
    def on(capability):
        gpu = mock.Mock(is_cuda=lambda: True, is_device_capability=lambda asked: asked == capability)
        return mock.patch("ckv_vllm.limits.current_platform", gpu)

    with on(90), pytest.raises(InputError, match="FLASH_ATTN; add --attention-backend TRITON_ATTN"):
        check_backend("FLASH_ATTN")
    with on(80):
        check_backend("FLASH_ATTN")


def test_the_docs_and_the_benchmark_ask_a_gpu_for_what_is_tested():
    docs = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
    [(variable, value, backend)] = re.findall(
        r"^(\w+)=(\w+) vllm serve .*--attention-backend (\w+)", docs, re.M
    )
    assert variable == "VLLM_USE_V2_MODEL_RUNNER" and os.environ[variable] == value
    job = dict.fromkeys(["users", "window", "k", "batch", "full_kv_bytes_per_event"], 1)
    with mock.patch("vllm.LLM") as started:
        bench_peer._start(job | {"device": "cuda", "model": "model"})
    assert started.call_args.kwargs["attention_backend"] == backend == "TRITON_ATTN"


def test_another_connector_beside_ours_is_refused(site):
    both = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [site.connector()]},
    }
    with pytest.raises(InputError, match="another connector"):
        site.serve(kv_transfer_config=both)


def test_the_entry_point_adds_its_model_and_loads_nothing_else():
    [entry] = entry_points(group="vllm.general_plugins", name="collectivekv")
    others = {name: model for name, model in ModelRegistry.models.items() if name != "CollectiveKVSASRec"}
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith("ckv")]:
            del sys.modules[name]
        entry.load()()
        entry.load()()
        assert {name for name in sys.modules if name.startswith("ckv")} == {"ckv_vllm", entry.module}
    assert ModelRegistry.models.keys() - others.keys() == {"CollectiveKVSASRec"}
    assert others.items() <= ModelRegistry.models.items()


@pytest.mark.parametrize("release", SETS, ids=lambda path: path.name)
def test_a_releases_export_loads_and_scores_as_its_bundle_did(site, release):
    export = unpack(release, site.directory / release.name) / "vllm"
    item_ids = json.loads((export / "items.json").read_text())
    history = [item_ids.index(item) for item in history_in(export)[0]]
    found = site.serve(f"{release.name}/vllm").ask("ann", history).outputs[0].logprobs[0]
    then = recorded(release, "answers")["bundles/sasrec"]["served"]["stepped"]
    shifts = [score - found[item_ids.index(item)].logprob for item, score in then.items()]
    assert max(shifts) - min(shifts) < 1e-3  # Log-probabilities are scores less one constant.
