"""The kernels for AMD GPUs. Each file binds one library, and declares its limits."""
