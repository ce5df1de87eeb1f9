"""Compiles launches for an H100, with no driver, and reads the machine code.

It goes through Triton's own JIT, so that arguments are specialised as a real launch's are.
`python -m triton_compile SHAPE...` prints a JSON line for each launch of those shapes.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from math import prod

import torch
import triton

from ckv_kernels import ops
from ckv_kernels.gpu import launch
from ckv_kernels.problems import random_problem
from ckv_models.config import ClickConfig, ModelConfig, choose_codes
from ckv_models.pool import Pool
from ckv_server.engine.footprint import default_page_size
from pretend_gpu.launches import H100

REFERENCE, DEFAULT = ModelConfig(10_000, width=256, layers=4, heads=4, window=2048), ModelConfig(3706)
CLICK = replace(DEFAULT, kind="hstu", click=ClickConfig())
SHAPES = {  # A model, its code, and the budgets that lead to that code's smaller forms.
    "reference": (REFERENCE, "default", [None, 0.0039]),
    "reference-hstu": (replace(REFERENCE, kind="hstu", time_buckets=64), "default", [None]),
    "reference-paper": (REFERENCE, "paper", [None]),
    "default": (DEFAULT, "default", [None, 0.0078, 0.005]),
    "default-hstu": (replace(DEFAULT, kind="hstu", time_buckets=64), "default", [None]),
    "default-paper": (DEFAULT, "paper", [None]),
    "largest-pool": (replace(DEFAULT, items=16_384), "default", [None]),
    "click": (CLICK, "default", [None]),
    "click-by-id": (replace(CLICK, non_clicks=True), "default", [None]),
}


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
        return usage, subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.DEVNULL
        )


def count_instructions(listing):
    """In the whole kernel, and in its longest loop: from a label to a later branch back to it."""
    labels, count, loop = {}, 0, 0
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = count
        elif re.match(r"\s+/\*[0-9a-f]+\*/", line) and " NOP" not in line:
            count += 1
            if branch := re.search(r"BRA.*(\.L\w+)", line):
                loop = max(loop, count - labels.get(branch[1], count))
    return count, loop


def describe(kernel, grid, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=grid, **constants)
    usage, listing = disassemble(compiled.asm["cubin"])
    instructions, loop = count_instructions(listing)
    rounds = triton.cdiv(constants["WINDOW"], constants["BLOCK"]) if "WINDOW" in constants else 1
    warps = prod(grid[1:]) * compiled.metadata.num_warps
    return {
        "kernel": kernel.__name__,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
        # Those that warps issue for one query with a full window.
        "instructions": warps * (instructions + (rounds - 1) * loop),
    }


def launch_all(config, code):
    """Every kernel that a layer of this shape can use."""
    case = random_problem(
        code.keys,
        code.values,
        [1, 1],
        heads=config.heads,
        head_size=config.head_size,
        window=config.window,
        page_size=default_page_size(config),
        softmax=config.kind == "sasrec",
        event_bias=config.uses_time,
    )
    case.attend_codes("triton")
    ops.attend_vectors(case.query, *case.full_cache("triton"), case.spans, case.scoring, "triton")
    for codes, book in ((case.key_codes, case.keys), (case.value_codes, case.values)):
        if book.spec.suits_reader:
            launch.write_codes(codes, torch.arange(2), torch.ones(2, 8), Pool(book.spec, 8).reader())


def main(names):
    def report(kernel, grid, out, *arguments, **constants):
        facts = describe(kernel, grid, out, *arguments, **constants)
        print(json.dumps({"triton": triton.__version__, "shape": name, **facts}), flush=True)
        return out.zero_()

    triton.runtime.driver.set_active(H100)
    launch.launch = report
    for name in names:
        config, code, budgets = SHAPES[name]
        for layer in dict.fromkeys(
            layer for budget in budgets for layer in choose_codes(config, code, budget)
        ):
            if layer.nbytes:
                launch_all(config, layer)


if __name__ == "__main__":
    main(sys.argv[1:] or SHAPES)
