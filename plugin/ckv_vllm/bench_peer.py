"""vLLM with prefix caching, as a baseline for `ckv bench step`. It runs in vLLM's own environment.

It writes the baseline's name. Then for each line that it reads, it serves one batch and writes how many items
it found. Two things favour vLLM: users' first windows are copies of a few, so that they share blocks, and
seen items are not filtered.
"""

import json
import os
import sys
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

_DISTINCT = 4
_SPARE_EVENTS = 256  # Room in vLLM's blocks for each user's new events.


def main() -> None:
    job, replies = json.loads(sys.argv[1]), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output.
    from vllm import SamplingParams
    from vllm.platforms import current_platform

    torch.set_flush_denormal(True)  # As our engine does.
    llm, rng = _start(job), np.random.default_rng(0)
    if current_platform.device_type != job["device"]:
        sys.exit(f"this vLLM runs on {current_platform.device_type}, and our engine on {job['device']}")
    asking = SamplingParams(max_tokens=1, temperature=0, logprobs=job["k"], detokenize=False)
    firsts = rng.integers(job["items"], size=(_DISTINCT, job["window"])).tolist()
    histories = [list(first) for first in islice(cycle(firsts), job["users"])]

    def serve(batch: list[list[int]]) -> list[Any]:
        for history in batch:
            history.append(int(rng.integers(job["items"])))
        return llm.generate([{"prompt_token_ids": history} for history in batch], asking, use_tqdm=False)

    serve(histories[:_DISTINCT])
    block_size = llm.llm_engine.vllm_config.cache_config.block_size
    # vLLM encodes a user's last, partial block again each time, so its cost depends on how full that is.
    for user, history in enumerate(histories):
        history += rng.integers(job["items"], size=user % block_size).tolist()
    serve(histories)
    own_kernels = type(current_platform).__module__.startswith("vllm.")
    print("vllm" if own_kernels else "vllm_without_its_kernels", file=replies, flush=True)
    turns = cycle(histories)
    for _ in sys.stdin:
        outputs = serve(list(islice(turns, job["batch"])))
        if (
            max(len(output.prompt_token_ids) - output.num_cached_tokens for output in outputs)
            > block_size + 1
        ):
            sys.exit("a request missed vLLM's prefix cache, so the baseline would be unfair")
        print(sum(len(output.outputs[0].logprobs[0]) for output in outputs), file=replies, flush=True)


def _start(job: dict[str, Any]) -> Any:
    from vllm import LLM

    on_cpu, events = job["device"] == "cpu", (job["users"] + 8) * (job["window"] + _SPARE_EVENTS) + 16_384
    return LLM(
        job["model"],
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        enforce_eager=on_cpu,
        attention_backend=None if on_cpu else "TRITON_ATTN",  # See `limits.check_backend`.
        dtype="float32" if on_cpu else "auto",  # A CPU is slow at fp16 products.
        max_logprobs=job["k"],
        max_num_seqs=job["batch"],
        kv_cache_memory_bytes=2 * job["full_kv_bytes_per_event"] * events,
        use_tqdm_on_load=False,
    )


if __name__ == "__main__":
    main()
