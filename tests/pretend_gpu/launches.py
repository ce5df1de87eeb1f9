"""Triton launches. Triton names the variant that it would compile, and plain torch does the work."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from ckv_kernels import reference
from ckv_kernels.gpu import launch
from ckv_kernels.layout import Codebook, CodeSpec, Scoring, Spans
from pretend_gpu.device import on_device, tensors_in, unseen

H100 = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)
"""As much of a driver as Triton needs in order to compile."""


def _spec(constants, prefix=""):
    return CodeSpec(*(constants[prefix + name] for name in ("STAGES", "POOL", "PRIVATE")))


def _reading(constants, pages, starts, lengths, lag_bias, event_bias, max_pages):
    scoring = Scoring(constants["SOFTMAX"], lag_bias, event_bias if constants["EVENT_BIAS"] else None)
    return Spans(pages, starts, lengths, constants["PAGE_SIZE"]), scoring


def weigh_entries(out, tables, keys, values, *rest, **constants):
    specs = _spec(constants, "K_"), _spec(constants, "V_")
    out.copy_(reference.weigh_entries(tables, keys, values, *specs, *_reading(constants, *rest)))


def attend_vectors(out, queries, keys, values, *rest, **constants):
    out.copy_(reference.attend_vectors(queries, keys, values, *_reading(constants, *rest)))


def expand(out, codes, slots, rows, count, **constants):
    out.copy_(reference.expand(codes, slots, Codebook(_spec(constants), rows, 1)))


def write_codes(codes, slots, readings, overlaps, **constants):
    spec, left = _spec(constants), readings
    indices = slots.new_empty(len(slots), spec.stages)
    for stage in range(spec.stages):
        first = stage * spec.pool_size
        indices[:, stage], left = left[:, : spec.pool_size].argmax(1), left[:, spec.pool_size :]
        if left.shape[1]:
            left = left - overlaps[first + indices[:, stage], first:]
    codes[slots] = spec.pack(indices, (left.clamp(-constants["LIMIT"], constants["LIMIT"]) + 0.5).floor())


_KERNELS = {kernel.__name__: kernel for kernel in (weigh_entries, attend_vectors, expand, write_codes)}


@contextmanager
def _driver():
    triton.runtime.driver.set_active(H100)
    try:
        yield
    finally:
        triton.runtime.driver.set_active(None)


def patches(device):
    def instead_of_compiling(key, fn, **_):
        device.variants.add((fn.name, key))
        return True

    def pretend_to_launch(kernel, grid, out, *arguments, **constants):
        with unseen():
            for tensor in tensors_in((out, arguments)) if out.numel() else ():
                if not on_device(tensor):
                    raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
                if not tensor.is_contiguous():
                    raise ValueError("a kernel would read this tensor as if it were contiguous")
            if out.numel():
                kernel.warmup(out, *arguments, grid=grid, **constants)
                _KERNELS[kernel.__name__](out, *arguments, **constants)
                device.ran(_KERNELS[kernel.__name__], (out, *arguments), constants, None)
        return out

    return [
        _driver(),
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", instead_of_compiling),
        mock.patch.object(launch, "launch", pretend_to_launch),
    ]
