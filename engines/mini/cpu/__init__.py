"""The fast path for a CPU: a whole step in one call, which Numba compiles from Python, for x86 and Arm alike.

Read `step` first, then `tasks` (how threads share it), `matmul` and `tile`, `attention`, `sampling` and `runner`.
`vectors` and `compiling` are their tools. `layers` is what the loader calls, and `int8` is lesson 07's simpler layer.
"""

import torch

NATIVE_BF16 = torch.cpu._is_avx512_bf16_supported()
