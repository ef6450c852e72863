"""Linear layers whose weights are stored as the Triton kernels read them. This file needs no Triton.

Their own `forward` dequantizes the matrix first, which is slow but works on any device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engines.mini.model import Linear
from engines.mini.rounding import Quantized, dequantize, slabs

SPAN = 64  # a quantized matrix has a whole number of spans in each row, and in each group


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """Codes [out, in] as int16 words. Eight neighbouring words hold the same eight neighbouring columns in each field.

    A tensor core expects one thread to hold two neighbouring columns out of every eight. Two neighbouring words hold
    only codes of one such thread, so once they are dequantized no value has to move between threads.
    """
    fields = codes.unflatten(1, (-1, 16 // bits, 8)).short()  # [out, runs, fields, words]
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=codes.device)[:, None]
    return (fields << shifts).sum(2, dtype=torch.int16).flatten(1)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=words.device)[:, None]
    return ((words.unflatten(1, (-1, 1, 8)) >> shifts) & (2**bits - 1)).flatten(1)


class PackedLinear(nn.Module):
    """4-bit codes in groups, as `round_to_groups` gives them, or 8-bit codes as `round_rows` gives them."""

    weight: Tensor  # [in / columns, out, words]: a kernel reads one slice of many rows at once, so those lie together
    scale_zero: Tensor  # [groups, out]: an fp16 scale and an int16 zero point in one int32, so one load fetches both
    bias: Tensor | None

    def __init__(self, quantized: Quantized, bits: int, bias: Tensor | None = None) -> None:
        super().__init__()
        codes, scales, zeros = quantized
        self.bits = bits
        group = codes.shape[1] // scales.shape[1]
        self.columns = SPAN if group % 128 else 128
        if bits == 4:  # the kernels expect one scale for each slice of columns, even where a group is longer
            scales = scales.repeat_interleave(group // self.columns, dim=1)
            zeros = zeros.repeat_interleave(group // self.columns, dim=1)
        else:  # a signed byte holds code - 128, which is the code with its top bit flipped
            codes = codes ^ 0x80
        words = torch.cat([pack_words(slab, bits) for (slab,) in slabs(codes)])
        slices = words.unflatten(1, (-1, self.columns * bits // 16)).transpose(0, 1)
        pairs = torch.stack([scales.T.half().view(torch.int16), zeros.T.short()], dim=-1)
        self.register_buffer("weight", slices.contiguous())
        self.register_buffer("scale_zero", pairs.view(torch.int32)[..., 0])
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        scales, zeros = self.scale_zero.T[..., None].view(torch.int16).unbind(-1)
        pieces = []
        for words, *scale_zero in slabs(self.weight.transpose(0, 1).flatten(1), scales.view(torch.float16), zeros):
            codes = unpack_words(words, self.bits) ^ (0x80 if self.bits == 8 else 0)
            pieces.append(F.linear(x, dequantize(codes, *scale_zero).to(x.dtype)))
        y = torch.cat(pieces, dim=-1)
        return y if self.bias is None else y + self.bias


class Fp8Linear(nn.Module):
    """Weights in fp8, with a scale for each row. Tensor cores can multiply them as they are, so they are not packed."""

    weight: Tensor  # [out, in]
    scales: Tensor  # [out], fp32
    bias: Tensor | None

    def __init__(self, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("scales", scales)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        pieces = []
        for weight, scales in slabs(self.weight, self.scales):
            pieces.append(F.linear(x, (weight.float() * scales[:, None]).to(x.dtype)))
        y = torch.cat(pieces, dim=-1)
        return y if self.bias is None else y + self.bias


AnyLinear = Linear | PackedLinear | Fp8Linear
