"""A CPU's layers. PyTorch's default matmul is tuned for many rows, and a decode step has one or a few."""

import torch
from torch import Tensor, nn

from engines.mini.model import RMSNorm, rms_norm
from engines.mini.rounding import Quantized


def cpu_linear(weight: Tensor | Quantized, bias: Tensor | None = None, bits: int = 8) -> nn.Module:
    """A layer that repacks its weights once, so that a few rows cost little more than reading them."""
    from engines.mini.cpu.matmul import TiledLinear  # only now, because importing it starts Numba

    return TiledLinear(weight, bias, bits)


def narrowest(weight: Tensor) -> Tensor:
    """The same values in 16 bits, if that changes none of them, as when they came from a 16-bit checkpoint."""
    for dtype in (torch.bfloat16, torch.float16):
        narrow = weight.to(dtype)
        if torch.equal(narrow.to(weight.dtype), weight):
            return narrow
    return weight


class CpuRMSNorm(RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """A CPU has no fused kernel for this. For one token, Python can do the arithmetic on the one number."""
        if x.numel() != len(self.weight):
            return rms_norm(x, self.weight, self.eps)
        length = torch.linalg.vector_norm(x, dtype=torch.float32).item()
        return (x * (length * length / x.numel() + self.eps) ** -0.5).mul_(self.weight)
