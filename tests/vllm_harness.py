"""A real vLLM with the connector, a real store, and our engine to compare it with."""

import os
from array import array
from contextlib import closing
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import torch
from click.testing import CliRunner
from vllm import LLM, SamplingParams
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

from ckv.main import cli
from ckv_models.cache_layout import CacheRows
from ckv_models.config import ModelConfig, choose_codes
from ckv_models.synthetic import random_bundle
from ckv_server.engine.core import Engine, Update
from ckv_server.engine.options import EngineOptions
from ckv_server.engine.state import Snapshot
from ckv_store.base import open_store
from ckv_vllm.saved import Owner, PromptCache
from engine_harness import NAMED

ITEMS, WINDOW, BLOCK = 300, 40, 16
SETTINGS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "dtype": "float32",
    "max_logprobs": -1,
    # Small enough that prompts are cut into chunks, and that a few users fill the blocks.
    "max_num_batched_tokens": 50,
    "max_num_seqs": 8,
    "num_gpu_blocks_override": 16,
    "kv_cache_memory_bytes": 1 << 24,
}


@cache
def bundle_of(name):
    """`default` has the default model's width and codes. `other` differs from it only in its weights."""
    config = ModelConfig(ITEMS, window=WINDOW, layers=3 if name == "shared" else 2)
    codes = NAMED[name] if name in ("full", "shared") else choose_codes(config, "default")
    return random_bundle(replace(config, codes=codes), seed=int(name == "other"))


def history(seed, events):
    return np.random.default_rng(seed).integers(ITEMS, size=events).tolist()


def asking(user, tokens=1, **params):
    extra = {"kv_transfer_params": {"user_id": user, **params}} if user is not None else None
    return SamplingParams(max_tokens=tokens, temperature=0, logprobs=-1, detokenize=False, extra_args=extra)


def logprobs(reply, token=0):
    found = reply.outputs[0].logprobs[token]
    return torch.tensor([found[item].logprob for item in range(ITEMS)])


def loaded(reply):
    return reply.kv_transfer_params["loaded_events"]


@cache
def _engine(model):
    return Engine(bundle_of(model), EngineOptions(1 << 24, backend="torch"))


def engine_logprobs(items, codes=None, model="default"):
    """Our engine's. It encodes the history itself, unless given the codes that precede the last event."""
    engine, steps = _engine(model), list(enumerate(items))
    if codes is None:
        snapshot = engine.encoder(0, steps[:-1], ())
    else:
        widths = [n for code in engine.config.codes for n in (code.key_bytes, code.values.nbytes)]
        columns = [part.contiguous() for part in torch.tensor(codes).split(widths, dim=1)]
        snapshot = Snapshot(0, CacheRows(columns[0::2], columns[1::2]), steps[-2:-1], array("i"))
    vectors, _ = engine.advance([Update(None, snapshot, steps[-1:], 1, len(steps))])
    return (engine.model.item_vectors @ vectors[0]).log_softmax(0)


def engine_codes(items, model="default"):
    """The codes that our engine keeps for the newest events."""
    records = _engine(model).encoder(0, list(enumerate(items)), ()).records
    pairs = zip(records.keys, records.values, strict=True)
    return torch.cat([codes for pair in pairs for codes in pair], dim=1).numpy()


def gap(reply, expected):
    return float((logprobs(reply) - expected).abs().max())


class Site:
    """vLLM allows one engine in a process, so asking for other settings is a restart."""

    def __init__(self, directory):
        self.directory, self.location = directory, str(directory / "store")
        self.store = open_store(self.location)
        self.llm = self._running = None

    def exported(self, model):
        bundle, out = self.directory / f"{model}-bundle", self.directory / model
        if not out.exists():
            bundle_of(model).save(bundle)
            arguments = ["export", str(bundle), "--format", "vllm", "--out", str(out)]
            assert CliRunner().invoke(cli, arguments, catch_exceptions=False).exit_code == 0
        return str(out)

    def connector(self):
        return {
            "kv_connector": "CollectiveKVConnector",
            "kv_connector_module_path": "ckv_vllm.connector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"store": self.location},
        }

    def serve(self, model="default", **settings):
        if self._running != (model, settings):
            self.stop()
            chosen = SETTINGS | {"kv_transfer_config": self.connector()} | settings
            with mock.patch.dict(os.environ), mock.patch("gc.collect"):  # It sets LD_PRELOAD.
                self.llm = LLM(self.exported(model), **chosen)
            self._running = model, settings
        self.forget()
        return self

    def forget(self):
        """Empties vLLM's own cache. Its blocks are spoiled too, so that reading one unfilled shows."""
        assert self.llm.reset_prefix_cache()
        with torch.inference_mode():
            for layer in self.llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
                layer.kv_cache.fill_(9)
                if layer._slot_codes is not None:
                    layer._slot_codes.fill_(0)

    def ask_all(self, prompts, params):
        return self.llm.generate([{"prompt_token_ids": items} for items in prompts], params, use_tqdm=False)

    def ask(self, user, items, **params):
        return self.ask_all([items], asking(user, **params))[0]

    def name(self, model="default"):
        return f"{bundle_of(model).version}/torch.float32"

    def raw(self, user):
        return self.store.load_prompt_codes(user, f"vllm/2/{self.name()}")

    def saved(self, user, items, model="default"):
        with closing(PromptCache({"store": self.location}, self.name(model))) as codes:
            return codes.load(Owner(user, None), items)

    def plant(self, user, items, span):
        """Stores other codes as those of this history."""
        owner = Owner(user, None)
        with closing(PromptCache({"store": self.location}, self.name())) as codes:
            codes.save([(owner, owner.fingerprint(items), span)])

    def stop(self):
        if self.llm:
            with mock.patch("gc.collect"):  # Collecting is most of the cost of a restart.
                self.llm.llm_engine.engine_core.shutdown()
        ensure_kv_transfer_shutdown()  # A start that was refused leaves its connector behind.
        self.llm = self._running = None

    def close(self):
        self.stop()
        self.store.close()
