"""Compiles for an H100, with no driver, exactly the launches that the kernel cases make."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ckv_kernels import ops
from ckv_kernels.gpu import launch
from ckv_models.pool import Pool
from kernel_cases import problem

POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def compile_instead(kernel, grid, *arguments, **constants):
    types = [POINTERS[value.dtype] if torch.is_tensor(value) else "i32" for value in arguments]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32))
    assert compiled.asm["cubin"] and ".target sm_90" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 227 * 1024
    print(kernel.__name__)
    return arguments[0].zero_()


def main():
    launch.launch = compile_instead
    for name in ("default", "paper, silu", "wide indices"):
        case = problem(name)
        case.attend_codes("triton")
        for codes, book in ((case.key_codes, case.keys), (case.value_codes, case.values)):
            launch.write_codes(codes, torch.arange(1), torch.ones(1, 8), Pool(book.spec, 8).reader())
        ops.attend_vectors(case.query, *case.full_cache("triton"), case.spans, case.scoring, "triton")
