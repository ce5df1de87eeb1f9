import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


@torch.library.custom_op("_C::init_cpu_memory_env", mutates_args=())
def bind_memory(nodes: list[int]) -> None:
    """Memory may come from any NUMA node."""


@torch.library.custom_op("_C::compute_slot_mapping_kernel_impl", mutates_args=["slots"])
def map_slots(
    starts: torch.Tensor, positions: torch.Tensor, tables: torch.Tensor, slots: torch.Tensor, block_size: int
) -> None:
    requests = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(requests)]
    slots[: len(requests)] = tables[requests, positions // block_size] * block_size + positions % block_size


class TorchPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Only the kernel that is used. vLLM's own way searches every module, and trips over TVM's."""
        from vllm.triton_utils.dispatcher import KernelOverride
        from vllm.utils.cpu_triton_utils import _compute_slot_mapping_kernel_impl
        from vllm.v1.worker.block_table import ComputeSlotMappingKernel as Owner

        if not isinstance(Owner.kernel, KernelOverride):
            Owner.kernel = KernelOverride(Owner.kernel, _compute_slot_mapping_kernel_impl)

    @classmethod
    def pre_register_and_update(cls, parser=None):
        """vLLM inspects a model in a new process, to keep CUDA out of this one. That takes 15 seconds."""
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "torch_platform.attention.TorchBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = 16  # As on a GPU.
            vllm_config.cache_config.user_specified_block_size = True
        super().check_and_update_config(vllm_config)
