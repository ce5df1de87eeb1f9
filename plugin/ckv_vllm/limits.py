"""The settings of vLLM that the model or the connector cannot honour. They are refused at start-up."""

import vllm
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ckv_models.errors import InputError

_RELEASE = "0.31."  # A connector leans on internals, where a change can be silently wrong.

# Others, FlashInfer among them, accept ALiBi slopes and then ignore them. CUSTOM is a platform's own.
_ALIBI_BACKENDS = ("FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN", "ROCM_ATTN", "ROCM_AITER_FA", "CUSTOM")


def check_backend(name: str) -> None:
    fault = f"the attention backend {name}; add --attention-backend TRITON_ATTN"
    # On Hopper, vLLM plans each batch for FlashAttention 3, and then fails, since ALiBi needs version 2.
    on_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    _refuse(
        "an exported SASRec", {fault: name not in _ALIBI_BACKENDS or (name == "FLASH_ATTN" and on_hopper)}
    )


def check_model_settings(config: VllmConfig) -> None:
    faults = {
        "tensor or pipeline parallelism; run replicas instead": config.parallel_config.world_size > 1,
        "--enable-prompt-embeds": config.model_config.enable_prompt_embeds,
        "--quantization": config.model_config.quantization is not None,
        "--load-format dummy": config.load_config.load_format == "dummy",
    }
    _refuse("an exported SASRec", faults)


def check_connector_settings(config: VllmConfig) -> None:
    faults = {
        f"vLLM {vllm.__version__}; install collectivekv[vllm]": not vllm.__version__.startswith(_RELEASE),
        'any kv_role but "kv_both"': config.kv_transfer_config.kv_role != "kv_both",
        "graph capture; add --enforce-eager": not config.model_config.enforce_eager,
        "speculative decoding": config.speculative_config is not None,
        "any --kv-cache-dtype but auto": config.cache_config.cache_dtype != "auto",
    }
    _refuse("CollectiveKVConnector", faults)


def _refuse(who: str, faults: dict[str, bool]) -> None:
    for what, present in faults.items():
        if present:
            raise InputError(f"{who} does not support {what}")
