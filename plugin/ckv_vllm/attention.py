"""vLLM's attention, on keys and values that have been through a layer's codes."""

import torch
from torch import Tensor
from vllm.config import CacheConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import Attention

from ckv_kernels import ops
from ckv_models.blocks import Block
from ckv_models.config import LayerCode, ModelConfig
from ckv_models.kv_formats import KVFormat, Pair, format_of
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
        self._format: KVFormat | None = None  # None for a full cache.
        self._slot_codes: Tensor | None = None

    def adopt(self, block: Block, code: LayerCode | None) -> None:
        """Call it once the block has its weights."""
        if code:
            device = self._device = block.norm.weight.device
            backend = (
                ops.fastest_backend(device, torch.float32) if device.type in ("cpu", "cuda") else "torch"
            )
            self._format = format_of(block, backend, faiss=False)
            self._widths = [code.key_bytes, code.values.nbytes]  # A slot's row is the two codes, joined.

    def keep_codes(self, slots: int) -> None:
        # vLLM pads a batch with the slot -1, which is the spare last row.
        self._slot_codes = torch.zeros(slots + 1, sum(self._widths), dtype=torch.uint8, device=self._device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes and returns [tokens, width] in float32, whatever the type of vLLM's blocks."""
        if self._format is None:
            key, value = key.half(), value.half()
        else:
            codes = torch.cat(self._format.encode(key, value), dim=1)
            key, value = self._expand(codes)
            slots = get_forward_context().slot_mapping.get(self.layer_name)
            if self._slot_codes is not None and slots is not None:  # vLLM's trial runs have none.
                self._slot_codes[slots[: len(codes)]] = codes[: len(slots)]
        return self(*(x.to(self.dtype).contiguous() for x in (query, key, value))).float()

    def _expand(self, codes: Tensor) -> Pair:
        assert self._format
        return self._format.decode(*(side.contiguous() for side in codes.split(self._widths, dim=1)))

    def read_codes(self, slots: Tensor) -> Tensor:
        assert self._slot_codes is not None
        return self._slot_codes[slots]

    def write_codes(self, slots: Tensor, codes: Tensor) -> None:
        """Expands them into vLLM's blocks, whose layout only the attention backend knows."""
        assert self._slot_codes is not None
        self._slot_codes[slots] = codes
        key, value = (x.to(self.dtype).unflatten(1, (self.num_heads, -1)) for x in self._expand(codes))
        self.impl.do_kv_cache_update(self, key, value, self.kv_cache, slots)
