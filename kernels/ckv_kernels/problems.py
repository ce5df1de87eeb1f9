"""Seeded synthetic inputs for the kernels, shared by the tests, benchmarks and the start-up check."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ckv_kernels import ops
from ckv_kernels.layout import Codebook, CodeSpec, Scoring, Spans


@dataclass(frozen=True)
class Problem:
    """The arguments of one attention call on codes."""

    query: Tensor
    key_codes: Tensor
    value_codes: Tensor
    keys: Codebook
    values: Codebook
    spans: Spans
    scoring: Scoring

    def attend_codes(self, backend: ops.Backend) -> Tensor:
        caches = self.key_codes, self.value_codes, self.keys, self.values
        return ops.attend_codes(self.query, *caches, self.spans, self.scoring, backend)

    def attend_expanded(self, backend: ops.Backend) -> Tensor:
        caches = self.key_codes, self.value_codes, self.keys, self.values
        return ops.attend_expanded(self.query, *caches, self.spans, self.scoring, backend)

    def full_cache(self, backend: ops.Backend) -> tuple[Tensor, Tensor]:
        """The same keys and values as fp16 vectors, in the same slots."""
        slots = torch.arange(len(self.key_codes), device=self.query.device)
        return (
            ops.expand(self.key_codes, slots, self.keys, backend).half(),
            ops.expand(self.value_codes, slots, self.values, backend).half(),
        )


def random_codes(spec: CodeSpec, count: int, generator: torch.Generator) -> Tensor:
    return spec.pack(
        torch.randint(spec.pool_size, (count, spec.stages), generator=generator),
        torch.randint(-127, 128, (count, spec.private), generator=generator),
    )


def random_problem(
    key_spec: CodeSpec,
    value_spec: CodeSpec,
    lengths: Sequence[int],
    *,
    heads: int,
    head_size: int,
    window: int,
    page_size: int,
    softmax: bool,
    event_bias: bool,
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Problem:
    """Spans start anywhere in their first page, and pages are scattered over the arena."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    def codebook(spec: CodeSpec) -> Codebook:
        rows = normal(spec.entries, heads * head_size)
        rows[spec.entries - spec.private :] /= 127
        return Codebook(spec, rows.half().float(), heads)  # Exact in fp16, as a bundle's are.

    queries, pages_each = len(lengths), -(-window // page_size) + 1
    slots = queries * pages_each * page_size
    spans = Spans(
        torch.randperm(queries * pages_each, generator=generator).view(queries, -1).int().to(device),
        torch.randint(page_size, (queries,), generator=generator).int().to(device),
        torch.tensor(lengths, dtype=torch.int32, device=device),
        page_size,
    )
    return Problem(
        normal(queries, heads, head_size) * head_size**-0.5,
        random_codes(key_spec, slots, generator).to(device),
        random_codes(value_spec, slots, generator).to(device),
        codebook(key_spec),
        codebook(value_spec),
        spans,
        Scoring(softmax, normal(window, heads), normal(queries, window) if event_bias else None),
    )
