"""Quantize weights to fewer bits, and pack them as checkpoints store them."""

from collections.abc import Iterator

import torch
from torch import Tensor

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # which of eight columns each 4-bit slot holds, lowest bits first
FP8_MAX = 448.0
SLAB = 2**22  # weights

Quantized = tuple[Tensor, Tensor, Tensor]  # codes, scales and zero points


def slabs(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A matrix and its companions, some rows at a time. A whole one in fp32 would take more memory than is saved."""
    rows = max(1, SLAB // tensors[0].shape[1])
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def round_to_groups(weight: Tensor, bits: int = 4, group: int = 128) -> Quantized:
    """Codes [out, in], and a scale and a zero point [out, in / group], with weight ≈ (code - zero) * scale."""
    top = 2**bits - 1
    groups = weight.float().unflatten(1, (-1, group))
    # The range must hold 0, or the zero point would not fit in a code.
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low) / top).half().float().clamp(min=2**-24)  # rounded now, as it is stored in fp16
    zeros = (-low / scales).round().clamp(0, top)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    return codes.flatten(1).to(torch.uint8), scales, zeros.to(torch.uint8)


def quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric quantization: int8 codes [out, in] and fp32 scales [out], with weight ≈ code * its row's scale."""
    weight = weight.float()
    largest = weight.abs().amax(dim=1)
    scales = storable(largest / 126)  # not 127, which leaves room for `storable` to round a scale down
    codes = (weight / scales[:, None]).round().clamp(-127, 127)
    return codes.to(torch.int8), scales


def storable(scales: Tensor) -> Tensor:
    """The nearest scales that both bf16 and fp16 hold exactly, and that are not zero."""
    return scales.bfloat16().half().float().clamp(min=2**-24)


def round_rows(weight: Tensor) -> Quantized:
    """`quantize_rows` in the form that `round_to_groups` returns: one group to a row, with a zero point of 128."""
    codes, scales = quantize_rows(weight)
    unsigned = (codes.short() + 128).to(torch.uint8)
    return unsigned, scales[:, None], torch.full_like(scales[:, None], 128, dtype=torch.uint8)


def round_rows_to_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """fp8 values [out, in] and fp32 scales [out], with weight ≈ value * its row's scale."""
    weight = weight.float()
    scales = weight.abs().amax(dim=1).clamp(min=1e-12) / FP8_MAX
    return (weight / scales[:, None]).to(torch.float8_e4m3fn), scales


def dequantize(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    groups = codes.float().unflatten(1, (scales.shape[1], -1))
    return ((groups - zeros[..., None]) * scales[..., None]).flatten(1)


def pack_awq(codes: Tensor) -> Tensor:
    """4-bit codes [rows, columns] as int32 [rows, columns / 8]."""
    slots = codes.unflatten(-1, (-1, 8))[..., AWQ_ORDER].to(torch.int32)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=codes.device)
    return (slots << shifts).sum(-1, dtype=torch.int32)


def unpack_awq(packed: Tensor) -> Tensor:
    """int32 [rows, columns / 8] as 4-bit codes [rows, columns]."""
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    columns = [((packed >> 4 * order.index(column)) & 0xF).to(torch.uint8) for column in range(8)]
    return torch.stack(columns, dim=-1).flatten(-2)


def from_awq(qweight: Tensor, scales: Tensor, qzeros: Tensor) -> Quantized:
    """A checkpoint's three tensors, which it stores transposed."""
    return unpack_awq(qweight).T.contiguous(), scales.T.float().contiguous(), unpack_awq(qzeros).T.contiguous()


def round_to_fp8(weight: Tensor, block: int = 128) -> tuple[Tensor, Tensor]:
    """fp8 values [out, in], and one scale per square block, with weight ≈ value * scale."""
    blocks = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))  # [out / 128, 128, in / 128, 128]
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / FP8_MAX
    return (blocks / scales).to(torch.float8_e4m3fn).reshape(weight.shape), scales[:, 0, :, 0]
