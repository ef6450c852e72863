"""Matrix products on a CPU, where PyTorch's default choice leaves speed behind in two cases."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from helpers.mini.model import Linear

FEW_ROWS = 8  # up to here a product waits for memory, not for arithmetic
THIN_ROWS = 64
NATIVE_BF16 = torch.cpu._is_avx512_bf16_supported()


class CpuLinear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        rows = x.numel() // x.shape[-1]
        if weight.dtype == torch.float32:
            if rows <= THIN_ROWS and bias is None:
                # The matrix library may give a thin product to one core. As a batch, each core reads a slab.
                slabs = weight.view(math.gcd(torch.get_num_threads(), len(weight)), -1, x.shape[-1])
                y = torch.bmm(x.reshape(1, rows, -1).expand(len(slabs), -1, -1), slabs.mT)
                return y.transpose(0, 1).reshape(*x.shape[:-1], -1)
        elif rows > FEW_ROWS and not (NATIVE_BF16 and weight.dtype == torch.bfloat16):
            # Without 16-bit instructions, widening the matrix once beats widening it for every row.
            return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
        return F.linear(x, weight, bias)
