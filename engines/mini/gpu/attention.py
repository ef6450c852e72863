"""FlashAttention over the paged KV cache, for any mix of prefill and decode.

Shapes: T tokens in the step, H heads, G KV heads, D head size. The cache is [slots, G, D], and a token's slot is
`block_tables[its batch slot, position // BLOCK] * BLOCK + position % BLOCK`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engines.mini.blocks import BLOCK
from engines.mini.config import Config
from engines.mini.gpu.overlap import overlapping, wait_for_inputs
from engines.mini.gpu.skinny import sum_parts
from engines.mini.model import RMSNorm

MAX_KV_SPLITS = tl.constexpr(16)


class AttentionMetadata(NamedTuple):
    """Where a step's tokens belong. It lives on the device, so a recorded graph can replay with new contents."""

    positions: Tensor  # [T]: in the cache
    batch_slots: Tensor  # [T]: rows of `block_tables`
    tiles: Tensor  # [tiles, 2]: first token and count of a run of one sequence's tokens that attend together
    block_tables: Tensor  # [batch_slots, blocks]
    decode_only: bool  # whether every tile is a single token
    tree_masks: Tensor | None = None  # [T]: bit n hides the token n slots earlier, which is on another branch
    long_context: bool = False  # whether some token attends to many keys, which are then worth splitting further


@triton.jit
def slots_of(table, positions, inside, BLOCK: tl.constexpr):
    return tl.load(table + positions // BLOCK, inside, 0).to(tl.int64) * BLOCK + positions % BLOCK


@triton.jit
def count_bits(bits):
    """Of the low 16, which is as many as a tree has nodes."""
    bits = bits - ((bits >> 1) & 0x5555)
    bits = (bits & 0x3333) + ((bits >> 2) & 0x3333)
    bits = (bits + (bits >> 4)) & 0x0F0F
    return (bits + (bits >> 8)) & 0x1F


@triton.jit(do_not_specialize=["table_width", "splits"])
def rope_and_store_kernel(
    qkv, splits, queries, keys, values, qk_norm, cos, signed_sin, positions, tree_masks, batch_slots, block_tables,
    table_width, eps,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Rotates some heads of one token. Its keys and values go into the cache."""
    token, dims = tl.program_id(0), tl.arange(0, WIDE)[None, :]
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    position = tl.load(positions + token)
    slot = slots_of(block_tables + tl.load(batch_slots + token) * table_width, position, True, BLOCK)
    if tree_masks is not None:  # other branches take up slots, but not positions in the text
        position -= count_bits(tl.load(tree_masks + token))
    cosine, sine = tl.load(cos + position * D + dims, dims < D), tl.load(signed_sin + position * D + dims, dims < D)
    wait_for_inputs(OVERLAP)
    head_starts, partners = qkv + (token * (H + 2 * G) + heads) * D, (dims + D // 2) % D
    inside, rotates = (heads < H + 2 * G) & (dims < D), (heads < H + G) & (dims < D)
    stride = tl.num_programs(0) * (H + 2 * G) * D
    raw = sum_parts(head_starts + dims, inside, splits, stride)
    own, partner = raw, sum_parts(head_starts + partners, inside, splits, stride)
    if qk_norm is not None:
        shrink = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / D + eps)
        own *= shrink * tl.load(qk_norm + heads * D + dims, rotates, 0).to(tl.float32)
        partner *= shrink * tl.load(qk_norm + heads * D + partners, rotates, 0).to(tl.float32)
    rotated = own * cosine + partner * sine
    tl.store(queries + (token * H + heads) * D + dims, rotated, rotates & (heads < H))
    tl.store(keys + (slot * G + heads - H) * D + dims, rotated, rotates & (heads >= H))
    tl.store(values + (slot * G + heads - H - G) * D + dims, raw, inside & (heads >= H + G))


@triton.jit(do_not_specialize=["table_width"])
def attention_kernel(
    queries, keys, values, out, log_weights, positions, tree_masks, batch_slots, tiles, block_tables, table_width,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, WIDE: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One tile's queries, for the heads that share one KV head, over one split of the keys."""
    tile, kv_head, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = 1 if log_weights is None else tl.num_programs(2)
    first, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    offsets, heads = tl.arange(0, QUERIES) // (H // G), kv_head * (H // G) + tl.arange(0, QUERIES) % (H // G)
    dims, position = tl.arange(0, WIDE)[None, :], tl.load(positions + first)
    table = block_tables + tl.load(batch_slots + first) * table_width
    end = tl.where(count > 0, position + count, 0)
    reach = WINDOW
    if tree_masks is not None:
        masked = tl.load(tree_masks + first + offsets, offsets < count, 0)[:, None]
        reach += 16
    begin = tl.maximum(position + 1 - reach, 0) + split * KEYS
    slots = slots_of(table, begin + tl.arange(0, KEYS), begin + tl.arange(0, KEYS) < end, BLOCK)
    wait_for_inputs(OVERLAP)
    inside = (offsets < count)[:, None] & (dims < D)
    q = tl.load(queries + ((first + offsets) * H + heads)[:, None] * D + dims, inside, 0)

    # An online softmax: keep the best score so far, and rescale the sums whenever it changes.
    best, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    weighted = tl.zeros([QUERIES, WIDE], tl.float32)
    for start in range(begin, end, KEYS * splits):
        seen = start + tl.arange(0, KEYS)
        places, stored = (slots[:, None] * G + kv_head) * D + dims, (seen < end)[:, None] & (dims < D)
        k, v = tl.load(keys + places, stored, 0), tl.load(values + places, stored, 0)
        slots = slots_of(table, seen + KEYS * splits, seen + KEYS * splits < end, BLOCK)
        age = (position + offsets)[:, None] - seen[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (1.4426950409 / D**0.5)  # in powers of 2
        if tree_masks is not None:
            shift = tl.minimum(tl.maximum(age, 0), 16)
            age = tl.where((masked >> shift) & 1 == 1, -1, age - count_bits(masked & ((1 << shift) - 1)))
        scores = tl.where((age >= 0) & (age < WINDOW), scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * rescale + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * rescale[:, None], input_precision="ieee")
        best = new_best

    total = tl.maximum(total, 1e-30)  # a split may hold no keys
    results = ((first + offsets) * H + heads) * splits + split
    tl.store(out + results[:, None] * D + dims, weighted / total[:, None], inside)
    if log_weights is not None:
        tl.store(log_weights + results, best + tl.log2(total), offsets < count)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(parts, log_weights, out, splits, D: tl.constexpr, WIDE: tl.constexpr, OVERLAP: tl.constexpr):
    """One head's splits, averaged by the share of the softmax that each one holds."""
    split_ids = tl.arange(0, MAX_KV_SPLITS)
    results = tl.program_id(0) * splits + split_ids
    dims = tl.arange(0, WIDE)
    wait_for_inputs(OVERLAP)
    logs = tl.load(log_weights + results, split_ids < splits, float("-inf"))
    part = tl.load(parts + results[:, None] * D + dims[None, :], (split_ids[:, None] < splits) & (dims[None, :] < D), 0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + tl.program_id(0) * D + dims, tl.sum(part * weights[:, None], 0) / tl.sum(weights), dims < D)


def tile_queries(config: Config, decode_only: bool, itemsize: int) -> int:
    """Rows of a tile's score matrix, one for each head of each token. The tensor cores need at least 16."""
    return max(triton.next_power_of_2(config.heads // config.kv_heads), 16 if decode_only or itemsize == 4 else 128)


def kv_splits(programs: int, long_context: bool) -> int:
    """A few KV heads cannot fill a GPU, so Flash-Decoding splits the keys. Merging them again costs a launch."""
    if long_context:
        return min(MAX_KV_SPLITS.value, triton.next_power_of_2(triton.cdiv(128 if programs < 16 else 256, programs)))
    return 8 if programs < 32 else 1


def attend(
    qkv: Tensor, keys: Tensor, values: Tensor, rope: tuple[Tensor, Tensor], qk_norm: RMSNorm | None,
    metadata: AttentionMetadata, config: Config, window: int | None,
) -> Tensor:  # fmt: skip
    """From qkv's partial sums [splits, T, (H + 2G) * D] to the output [T, H * D]. `rope` is 2 x [positions, D]."""
    count, heads, kv_heads, head_dim = qkv.shape[1], config.heads, config.kv_heads, config.head_dim
    positions, batch_slots, tiles, block_tables, decode_only, tree_masks, long_context = metadata
    wide, options = max(16, triton.next_power_of_2(head_dim)), overlapping(qkv.device)
    queries = keys.new_empty(count, heads * head_dim)
    rope_and_store_kernel[(count, triton.cdiv(heads + 2 * kv_heads, 8))](
        qkv, len(qkv), queries, keys, values, qk_norm and qk_norm.weight, *rope, positions, tree_masks, batch_slots,
        block_tables, block_tables.shape[1], config.norm_eps, heads, kv_heads, head_dim, wide, 8, BLOCK, **options,
    )  # fmt: skip
    splits = kv_splits(count * kv_heads, long_context) if decode_only else 1
    keys_per_turn = (128 if decode_only else 64) // keys.itemsize
    stages = 2 if decode_only and count * kv_heads >= 256 else 3  # with fewer stages, more programs fit in an SM
    out = torch.empty_like(queries)
    parts = out if splits == 1 else qkv.new_empty(count, heads, splits, head_dim, dtype=torch.float32)
    log_weights = None if splits == 1 else parts.new_empty(count, heads, splits)
    attention_kernel[(len(tiles), kv_heads, splits)](
        queries, keys, values, parts, log_weights, positions, tree_masks, batch_slots, tiles, block_tables,
        block_tables.shape[1], heads, kv_heads, head_dim, wide, window or 2**30, BLOCK,
        tile_queries(config, decode_only, keys.itemsize), keys_per_turn,
        num_warps=4 if wide <= 128 else 8, num_stages=stages, **options,
    )  # fmt: skip
    if splits > 1:
        merge_kernel[(count * heads,)](parts, log_weights, out, splits, head_dim, wide, **options)
    return out
