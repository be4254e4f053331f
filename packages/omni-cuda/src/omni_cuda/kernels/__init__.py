"""The kernels for NVIDIA GPUs. Each file binds one library, and declares its limits."""
