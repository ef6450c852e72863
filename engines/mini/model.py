"""The decoder. It is a Llama-style transformer: RMSNorm, RoPE, grouped-query attention (GQA) and a SwiGLU FFN.

Shapes: B sequences, T new tokens each, W width, H query heads, G KV heads, D head size, F FFN width.
"""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engines.mini.config import Config


class Cache(Protocol):
    """Whatever remembers earlier tokens also attends to them, so the decoder need not know how they are stored."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store k and v [B, T, G, D], and return what q [B, T, H, D] attends to, [B, T, H * D]."""


class Linear(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("weight", weight)  # [out, in]
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm: divide each vector x [..., W] by its root mean square, and multiply it by the weight [W]."""
    wide = x.float()  # a sum of squares would overflow fp16, and lose most of its digits in bf16
    mean_square = (wide * wide).mean(dim=-1, keepdim=True)
    normalized = wide * torch.rsqrt(mean_square + eps)
    return normalized.to(x.dtype) * weight


class RMSNorm(nn.Module):
    """PyTorch's own version of `rms_norm`, which is a single kernel on a GPU and a single node in an exported graph."""

    weight: Tensor

    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """RoPE: turn each pair (i, i + D/2) of a head [..., D] by its position's angle."""
    partners = x.roll(x.shape[-1] // 2, dims=-1)  # the two halves change places
    return torch.addcmul(x * cos, partners, signed_sin)  # x * cos + partners * signed_sin, in two operations


def swiglu(gate_up: Tensor) -> Tensor:
    """SwiGLU: from the gate and up projections, side by side in [..., 2F], to the FFN's activations [..., F]."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class Block(nn.Module):
    """One layer, with four matmuls where a checkpoint has seven."""

    def __init__(
        self,
        config: Config,
        index: int,
        attention_norm: RMSNorm,
        qkv: nn.Module,
        qk_norm: RMSNorm | None,
        out: nn.Module,
        ffn_norm: RMSNorm,
        gate_up: nn.Module,
        down: nn.Module,
    ) -> None:
        super().__init__()
        self.config = config
        self.index = index
        self.attention_norm = attention_norm
        self.qkv = qkv
        self.qk_norm = qk_norm
        self.out = out
        self.ffn_norm = ffn_norm
        self.gate_up = gate_up
        self.down = down

    def forward(self, x: Tensor, cos: Tensor, signed_sin: Tensor, cache: Cache) -> Tensor:
        return decoder_layer(self, x, cos, signed_sin, cache)


def decoder_layer(block: Block, x: Tensor, cos: Tensor, signed_sin: Tensor, cache: Cache) -> Tensor:
    """Add attention, and then the FFN, to the residual stream x [B, T, W]."""
    config = block.config
    qkv = block.qkv(block.attention_norm(x))
    qkv = qkv.unflatten(-1, (-1, config.head_dim))  # [B, T, H + 2G, D]
    qk, v = qkv.split_with_sizes([config.heads + config.kv_heads, config.kv_heads], dim=2)
    if block.qk_norm is not None:  # Qwen3
        qk = block.qk_norm(qk)
    qk = rotate(qk, cos, signed_sin)  # one call rotates the queries and the keys
    q, k = qk.split_with_sizes([config.heads, config.kv_heads], dim=2)
    attended = cache.attend(block.index, q, k, v)  # [B, T, H * D]
    x = x + block.out(attended)

    gate_up = block.gate_up(block.ffn_norm(x))  # [B, T, 2F]
    return x + block.down(swiglu(gate_up))


class HeadNorm(RMSNorm):
    """Normalises each head alone. The weight is [H + G, D]: the query norm's for H heads, then the key norm's."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], None, self.eps) * self.weight


class Decoder(nn.Module):
    embedding: Tensor
    frequencies: Tensor

    def __init__(
        self,
        config: Config,
        embedding: Tensor,
        blocks: list[Block],
        norm: RMSNorm,
        head: nn.Module,
        frequencies: Tensor,
        rope_gain: float,
    ) -> None:
        super().__init__()
        self.config = config
        self.rope_gain = rope_gain
        self.register_buffer("embedding", embedding)  # [vocabulary, W]
        self.register_buffer("frequencies", frequencies)  # [D / 2], fp32
        self.blocks = nn.ModuleList(blocks)
        self.norm = norm
        self.head = head

    def rope(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The two factors that `rotate` needs, each [B, T, 1, D], shared by every layer."""
        angles = positions[..., None, None] * self.frequencies
        cos, sin = angles.cos() * self.rope_gain, angles.sin() * self.rope_gain
        dtype = self.embedding.dtype
        return torch.cat([cos, cos], dim=-1).to(dtype), torch.cat([-sin, sin], dim=-1).to(dtype)

    def forward(self, tokens: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """Hidden states [B, T, W] for tokens and positions [B, T]."""
        x = F.embedding(tokens, self.embedding)
        cos, signed_sin = self.rope(positions)
        for block in self.blocks:
            x = block(x, cos, signed_sin, cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """Apart from `forward`, because a prompt needs logits for its last token only."""
        return self.head(self.norm(hidden))


def linears_of(model: Any) -> list[Any]:
    """A decoder's linear layers, in the order in which a step uses them."""
    layers = [linear for block in model.blocks for linear in (block.qkv, block.out, block.gate_up, block.down)]
    return [*layers, model.head]
