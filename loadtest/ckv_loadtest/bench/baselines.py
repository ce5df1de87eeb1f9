"""What an engineer would write in torch without us. Both get every advantage that we could think of."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckv_loadtest.bench.harness import K
from ckv_models.config import ModelConfig
from ckv_models.synthetic import random_bundle


class _Baseline:
    def __init__(
        self, config: ModelConfig, users: int, batch: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.batch, self._users, self._turn = batch, users - users % batch, 0
        self._model = random_bundle(config).model.to(device, dtype)
        self._histories = torch.randint(config.items, (users, config.window), device=device)

    def _next_users(self) -> slice:
        first = self._turn * self.batch % self._users
        self._turn += 1
        return slice(first, first + self.batch)

    def _top(self, vectors: Tensor, users: slice) -> Tensor:
        scores = vectors @ self._model.item_vectors.T
        return scores.scatter_(1, self._histories[users], -torch.inf).topk(K).indices.cpu()


class Recompute(_Baseline):
    """No cache: the model over the last `window` item ids, with the last layer run for one event only."""

    @torch.inference_mode()
    def __call__(self) -> Tensor:
        users = self._next_users()
        return self._top(
            self._model(self._histories[users], outputs=1, cache=lambda _, k, v: (k, v))[:, 0], users
        )


class EagerFullCache(_Baseline):
    """A contiguous ring buffer of K and V. A batch's users are neighbours, so nothing is gathered."""

    def __init__(
        self, config: ModelConfig, users: int, batch: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(config, users, batch, device, dtype)
        shape = config.layers, 2, users, config.heads, config.window, config.head_size
        one_user = torch.randn(shape[3:]).to(self._model.item_vectors)
        self._cache = one_user.expand(shape).contiguous()
        self._biases = [block.lag_bias().T[None, :, None].contiguous() for block in self._model.blocks]

    @torch.inference_mode()
    def __call__(self) -> Tensor:
        model, users = self._model, self._next_users()
        config, slot = model.config, self._turn % model.config.window
        hidden = model.embed(self._histories[users, slot])
        for block, (keys, values), bias in zip(
            model.blocks, self._cache[:, :, users], self._biases, strict=True
        ):
            *parts, gate = block.project(hidden)
            query, keys[:, :, slot], values[:, :, slot] = (x.unflatten(1, (config.heads, -1)) for x in parts)
            if block.softmax:
                attended = F.scaled_dot_product_attention(query[:, :, None], keys, values, bias, scale=1.0)
            else:
                attended = F.silu(query[:, :, None] @ keys.mT + bias) @ values / config.window
            hidden = block.finish(hidden, attended.flatten(1), gate)
        return self._top(model.norm(hidden), users)
