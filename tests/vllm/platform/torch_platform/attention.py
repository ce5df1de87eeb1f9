"""Paged attention with ALiBi and a sliding window. Blocks are [heads, slots, K then V]."""

import torch
import torch.nn.functional as F
from vllm.v1.attention.backend import AttentionMetadataBuilder, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl


class TorchBackend(CPUAttentionBackend):
    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @staticmethod
    def get_impl_cls():
        return TorchAttention

    @staticmethod
    def get_builder_cls():
        return Builder


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class TorchAttention(CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        slots, size = slot_mapping[: len(key)], kv_cache.shape[2]
        kv_cache[slots // size, :, slots % size] = torch.cat((key, value), dim=-1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **unused):
        if attn_metadata is None:
            return output
        size, starts = kv_cache.shape[2], attn_metadata.query_start_loc.tolist()
        for request, length in enumerate(attn_metadata.seq_lens[: attn_metadata.num_reqs].tolist()):
            rows = slice(starts[request], starts[request + 1])
            asking = torch.arange(length - (rows.stop - rows.start), length)
            first = max(0, int(asking[0]) - self.sliding_window + 1) // size
            blocks = attn_metadata.block_table_tensor[request, first : -(-length // size)]
            held = kv_cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[:, : length - first * size]
            lags = asking[:, None] - torch.arange(first * size, length)
            outside = torch.where((lags < 0) | (lags >= self.sliding_window), -torch.inf, 0.0)
            bias = torch.addcmul(outside, self.alibi_slopes[:, None, None], lags.float(), value=-1)
            keys, values = held.float()[None].chunk(2, dim=-1)
            queries = query[rows].transpose(0, 1).float()[None]
            attended = F.scaled_dot_product_attention(queries, keys, values, bias[None], scale=self.scale)
            output[rows] = attended[0].transpose(0, 1)
        return output
