"""vLLM's wheel has only CUDA kernels. This platform stands plain torch in for the three that SASRec needs.

The scheduler, block manager, prefix cache, model runner and sampler are vLLM's own. It leans on internals
of the pinned release, and its timings are not vLLM's speed.
"""


def activate():
    return "torch_platform.platform.TorchPlatform"
