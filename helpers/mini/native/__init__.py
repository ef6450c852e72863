"""8-bit kernels for a CPU, which Numba compiles from Python. Read `runner`, `step`, `product`, then `tile`."""
