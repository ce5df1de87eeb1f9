"""The KV connector, as vLLM calls it. One instance lives in the scheduler, and one in the worker."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole, SupportsHMA
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from ckv_models.errors import InputError
from ckv_vllm.attention import CodedAttention
from ckv_vllm.exported import SECTION, Description
from ckv_vllm.limits import check_connector_settings
from ckv_vllm.planner import Plan, Planner
from ckv_vllm.saved import PromptCache, Span

__all__ = ["CollectiveKVConnector"]

_Finished = tuple[bool, dict[str, Any] | None]


class CollectiveKVConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_connector_settings(vllm_config)
        description = Description.read(getattr(vllm_config.model_config.hf_config, SECTION, None))
        if description.model.codes is None:
            raise InputError(
                "this model has a full cache, so no codes to save; export one from `ckv compress`"
            )
        self._code_bytes = [code.nbytes for code in description.model.codes]
        [group] = kv_cache_config.kv_cache_groups
        self._slots = kv_cache_config.num_blocks * group.kv_cache_spec.block_size
        self._cache = PromptCache(
            vllm_config.kv_transfer_config.kv_connector_extra_config,
            f"{description.model_version}/{vllm_config.model_config.dtype}",
        )
        self._planner = Planner(self._cache, description.model.window, group.kv_cache_spec.block_size)
        self._layers: list[CodedAttention] = []

    @property
    def requires_kv_delivery(self) -> bool:
        """A lost save is only a later miss."""
        return False

    def shutdown(self) -> None:
        self._cache.close()

    # In the scheduler.

    def on_new_request(self, request: Request) -> None:
        self._planner.add(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        return self._planner.match(request, num_computed_tokens), False

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._planner.allocated(request, blocks.get_block_ids()[0])

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        return self._planner.plan(scheduler_output)

    def request_finished_all_groups(self, request: Request, block_ids: object) -> _Finished:
        return False, self._planner.finish(request)

    # In the worker.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        if get_kv_transfer_group() is not self:  # Another connector would fill blocks without their codes.
            raise InputError("CollectiveKVConnector cannot be combined with another connector")
        modules = self._vllm_config.compilation_config.static_forward_context.values()
        self._layers = [module for module in modules if isinstance(module, CodedAttention)]
        for layer in self._layers:
            layer.keep_codes(self._slots)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        if loads := self._get_connector_metadata().loads:
            slots, codes = (self._on_device(arrays) for arrays in zip(*loads, strict=True))
            for layer, columns in zip(self._layers, codes.split(self._code_bytes, dim=1), strict=True):
                layer.write_codes(slots, columns)

    def wait_for_save(self) -> None:
        if saves := self._get_connector_metadata().saves:
            slots = self._on_device([save.slots for save in saves])
            codes = torch.cat([layer.read_codes(slots) for layer in self._layers], dim=1).cpu()
            parts = codes.split([len(save.slots) for save in saves])
            self._cache.save(
                [
                    (save.owner, save.fingerprint, Span(save.start, part.numpy()))
                    for save, part in zip(saves, parts, strict=True)
                ]
            )

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Every layer is loaded before the step."""

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: object, **kwargs: Any) -> None:
        """Every layer is saved after the step."""

    def _on_device(self, arrays: Any) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(self._layers[0].kv_cache.device)
