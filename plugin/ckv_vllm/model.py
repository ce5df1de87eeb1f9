"""SASRec as a vLLM model: a token is an item, and the logits are the items' scores."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig

from ckv_models.sequence import SequenceModel
from ckv_vllm.attention import CodedAttention
from ckv_vllm.exported import SECTION, Description
from ckv_vllm.limits import check_model_settings


class SASRec(nn.Module):
    """Computes in float32, as our engine does, so that both pick the same pool rows.

    vLLM's `--dtype` is the type of its blocks and of attention alone.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        check_model_settings(vllm_config)
        self._description = Description.read(getattr(vllm_config.model_config.hf_config, SECTION, None))
        config = self._description.model
        self.sequence = SequenceModel(config).float().requires_grad_(False)
        self._attentions = [
            CodedAttention(config, slopes, vllm_config.cache_config, f"{prefix}layers.{layer}.attn")
            for layer, slopes in enumerate(self._description.slopes)
        ]
        self.attentions = nn.ModuleList(self._attentions)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        tensors = {name: tensor.clone() for name, tensor in weights}  # A loader may reuse its buffer.
        self._description.check(tensors)
        self.sequence.load_state_dict(tensors)
        codes = self._description.model.codes
        for layer, attention in enumerate(self._attentions):
            attention.adopt(self.sequence.blocks[layer], codes[layer] if codes else None)
        return {f"sequence.{name}" for name in tensors}

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.sequence.embed(input_ids)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        hidden = self.embed_input_ids(input_ids)
        for block, attention in zip(self.sequence.blocks, self._attentions, strict=True):
            query, key, value, gate = block.project(hidden)
            hidden = block.finish(hidden, attention.attend(query, key, value), gate)
        return self.sequence.norm(hidden)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.sequence.output_head.scores(hidden_states.float())
