"""The entry point. Every vLLM process loads it, whatever it serves, so it only adds two names."""

from transformers import AutoConfig, PretrainedConfig
from vllm import ModelRegistry

from ckv_vllm import ARCHITECTURE, MODEL_TYPE


class SASRecConfig(PretrainedConfig):
    """vLLM reads `config.json` through Transformers, which makes each key an attribute of this."""

    model_type = MODEL_TYPE


def register() -> None:
    AutoConfig.register(MODEL_TYPE, SASRecConfig, exist_ok=True)
    ModelRegistry.register_model(ARCHITECTURE, "ckv_vllm.model:SASRec")
