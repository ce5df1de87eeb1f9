"""vLLM's attention, on keys and values that have been through a layer's codes."""

import torch
from torch import Tensor
from vllm.config import CacheConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention

from ckv_models.blocks import Block
from ckv_models.config import ModelConfig
from ckv_vllm.codec import LayerCodec
from ckv_vllm.limits import check_backend


class CodedAttention(Attention):
    """With a connector, it keeps the code of every slot of vLLM's blocks, at under 1% of their size.

    Whatever vLLM does with a block (shares it, fills it in chunks, frees it) then holds for its codes,
    so the codes that are saved are always those that were attended to.
    """

    def __init__(self, config: ModelConfig, slopes: list[float], cache: CacheConfig, prefix: str) -> None:
        super().__init__(
            config.heads,
            config.head_size,
            scale=1.0,  # The block scales its queries.
            alibi_slopes=slopes,
            cache_config=cache,
            per_layer_sliding_window=config.window,
            prefix=prefix,
        )
        check_backend(self.attn_backend.get_name())
        self.codec: LayerCodec | None = None  # None for a full cache.
        self._slot_codes: Tensor | None = None

    def adopt(self, block: Block) -> None:
        """Call it once the block has its weights."""
        self.codec = LayerCodec(block) if block.config.codes else None

    def keep_codes(self, slots: int) -> None:
        assert self.codec
        # vLLM pads a batch with the slot -1, which is the spare last row.
        self._slot_codes = torch.zeros(
            slots + 1, self.codec.nbytes, dtype=torch.uint8, device=self.codec.device
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes and returns [tokens, width] in float32, whatever the type of vLLM's blocks."""
        if self.codec is None:
            key, value = key.half(), value.half()
        else:
            codes = self.codec.encode(key, value)
            key, value = self.codec.expand(codes)
            slots = get_forward_context().slot_mapping.get(self.layer_name)
            if self._slot_codes is not None and slots is not None:  # vLLM's trial runs have none.
                self._slot_codes[slots[: len(codes)]] = codes[: len(slots)]
        return self(*(x.to(self.dtype).contiguous() for x in (query, key, value))).float()

    def read_codes(self, slots: Tensor) -> Tensor:
        assert self._slot_codes is not None
        return self._slot_codes[slots]

    def write_codes(self, slots: Tensor, codes: Tensor) -> None:
        """Expands them into vLLM's blocks, whose layout only the attention backend knows."""
        assert self.codec and self._slot_codes is not None
        self._slot_codes[slots] = codes
        key, value = (x.to(self.dtype).unflatten(1, (self.num_heads, -1)) for x in self.codec.expand(codes))
        self.impl.do_kv_cache_update(self, key, value, self.kv_cache, slots)
