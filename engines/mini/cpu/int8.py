"""A linear layer with 8-bit weights and float activations, for any CPU. Numba compiles its two kernels."""

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engines.mini.cpu import NATIVE_BF16
from engines.mini.cpu.compiling import share_threads

# Past this many tokens, it is faster to convert the whole matrix once and call PyTorch's matmul.
FEW_TOKENS = 12 if NATIVE_BF16 else 32
MATMUL_DTYPE = torch.bfloat16 if NATIVE_BF16 else torch.float32  # this CPU's fastest floats; both hold any code exactly


@numba.njit(parallel=True, fastmath=True)
def int8_gemv(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """One token: from x [in], codes [out, in] and scales [out] to y [out]. A weight is a float only in a register."""
    outputs, inputs = codes.shape
    y = np.empty(outputs, np.float32)
    for row in numba.prange(outputs):
        total = np.float32(0)
        for column in range(inputs):
            total += x[column] * np.float32(codes[row, column])
        y[row] = total * scales[row]
    return y


@numba.njit(parallel=True, fastmath=True)
def int8_gemm(x: np.ndarray, codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Several tokens: from x [T, in] to y [T, out]. Each weight is converted once for four tokens."""
    outputs, inputs = codes.shape
    last = len(x) - 1
    y = np.empty((len(x), outputs), np.float32)
    for row in numba.prange(outputs):  # a row is read from memory once, and stays in the CPU's cache for all the tokens
        for a in range(0, len(x), 4):
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)  # a short group repeats the last token
            total_a = total_b = total_c = total_d = np.float32(0)
            for column in range(inputs):
                weight = np.float32(codes[row, column])
                total_a += x[a, column] * weight
                total_b += x[b, column] * weight
                total_c += x[c, column] * weight
                total_d += x[d, column] * weight
            y[a, row] = total_a * scales[row]
            y[b, row] = total_b * scales[row]
            y[c, row] = total_c * scales[row]
            y[d, row] = total_d * scales[row]
    return y


def int8_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """From fp32 x [T, in] to [T, out], by whichever of three methods is fastest for T tokens."""
    if len(x) > FEW_TOKENS:
        sums = F.linear(x.to(MATMUL_DTYPE), codes.to(MATMUL_DTYPE))
        return sums.float().mul_(scales)
    if len(x) == 1:
        y = int8_gemv(x.numpy()[0], codes.numpy(), scales.numpy())[None]
    else:
        y = int8_gemm(x.numpy(), codes.numpy(), scales.numpy())
    return torch.from_numpy(y)


class Int8Linear(nn.Module):
    """It holds what `rounding.quantize_rows` returns."""

    def __init__(self, codes: Tensor, scales: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.codes = codes.contiguous()
        self.scales = scales.contiguous()
        self.bias = bias
        share_threads()
        for tokens in (1, 2):  # Numba compiles now, and not in the middle of a reply
            int8_linear(torch.zeros(tokens, codes.shape[1]), self.codes[:1], self.scales[:1])

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.codes.shape[1]:  # compiled code would read past the end
            raise ValueError(f"This layer takes {self.codes.shape[1]} inputs, and was given {x.shape[-1]}.")
        y = int8_linear(x.reshape(-1, x.shape[-1]).float().contiguous(), self.codes, self.scales)
        y = y.to(x.dtype).view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias
