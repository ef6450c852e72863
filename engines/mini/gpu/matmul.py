"""Choose the kernel for a matmul, by its number of tokens and by how its weights are stored."""

import torch.nn.functional as F
from torch import Tensor

from engines.mini.gpu.dequantize import dequantize_matrix
from engines.mini.gpu.elementwise import fused_swiglu
from engines.mini.gpu.fp8 import Fp8Tokens, fp8_matmul, to_fp8
from engines.mini.gpu.matvec import matvec
from engines.mini.gpu.packed import AnyLinear, Fp8Linear, PackedLinear
from engines.mini.gpu.skinny import skinny_matmul
from engines.mini.model import Linear

# Past this many tokens the vendor's matmul is quicker, even where the whole matrix must first be dequantized for it.
SKINNY_TOKENS = {Linear: 32, Fp8Linear: 64, PackedLinear: 512}


def takes_matvec(count: int, linear: AnyLinear) -> bool:
    return count == 1 and isinstance(linear, Linear)


def takes_fp8(count: int, linear: AnyLinear) -> bool:
    return isinstance(linear, Fp8Linear) and count > SKINNY_TOKENS[Fp8Linear]


def matmul(x: Tensor | Fp8Tokens, linear: AnyLinear, split: bool = True) -> Tensor:
    """`linear(x)` for x [T, inputs], as partial sums [splits, T, outputs]. Without `split` there is only one."""
    if isinstance(x, Tensor) and takes_fp8(len(x), linear):
        x = to_fp8(x)
    if isinstance(x, Fp8Tokens):
        assert isinstance(linear, Fp8Linear)
        return fp8_matmul(x, linear)[None]
    if takes_matvec(len(x), linear):
        return matvec(x, linear)[None]
    if len(x) <= SKINNY_TOKENS[type(linear)]:
        return skinny_matmul(x, linear, split=split)
    weight = dequantize_matrix(linear, x.dtype) if isinstance(linear, PackedLinear) else linear.weight
    return F.linear(x, weight, linear.bias)[None]


def gated_matmul(x: Tensor | Fp8Tokens, linear: AnyLinear) -> Tensor | Fp8Tokens:
    """`swiglu(linear(x))`, in the form that the next matmul wants."""
    if isinstance(x, Fp8Tokens):
        return to_fp8(matmul(x, linear)[0], gated=True)
    if len(x) <= SKINNY_TOKENS[type(linear)]:
        return skinny_matmul(x, linear, gated=True)[0]
    return fused_swiglu(matmul(x, linear)[0])
