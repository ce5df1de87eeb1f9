"""One layer's keys and values as rows of bytes, and back."""

import torch
from torch import Tensor

from ckv_kernels import ops
from ckv_models.blocks import Block
from ckv_models.pool import Pool


class LayerCodec:
    """A row is the key's code and then the value's, or only the value's if the two share it."""

    def __init__(self, block: Block) -> None:
        assert isinstance(block.keys, Pool) and isinstance(block.values, Pool)
        self._keys, self._values, self._shared = block.keys, block.values, block.shares_code
        self._books = [pool.codebook(block.config.heads) for pool in (block.keys, block.values)]
        self.nbytes = block.values.spec.nbytes + (0 if self._shared else block.keys.spec.nbytes)
        self.device = block.keys.rows.device
        known = self.device.type in ("cpu", "cuda")
        self._backend = ops.fastest_backend(self.device, torch.float32) if known else "torch"

    def encode(self, key: Tensor, value: Tensor) -> Tensor:
        codes = self._values.encode(value)
        return codes if self._shared else torch.cat((self._keys.encode(key), codes), dim=1)

    def expand(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._books
        rows = torch.arange(len(codes), device=self.device)
        return (
            ops.expand(codes[:, : keys.spec.nbytes].contiguous(), rows, keys, self._backend),
            ops.expand(codes[:, -values.spec.nbytes :].contiguous(), rows, values, self._backend),
        )
