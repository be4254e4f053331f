"""The kernels for Ascend NPUs. Each file binds one library, and declares its limits."""
