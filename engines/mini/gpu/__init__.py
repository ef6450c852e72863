"""The fast path for an NVIDIA GPU. Read `runner` and `inputs` first, then the Triton kernels that they launch.

`residual` and `matmul` choose the kernel for each matmul: `matvec`, `skinny`, or the vendor's.

The kernels also run on any CPU, slowly, if TRITON_INTERPRET=1 is set before they are imported.
"""
