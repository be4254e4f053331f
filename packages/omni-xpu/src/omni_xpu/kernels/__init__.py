"""The kernels for Intel GPUs. Each file binds one library, and declares its limits."""
