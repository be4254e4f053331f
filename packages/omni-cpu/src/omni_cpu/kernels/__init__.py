"""The CPU kernels. Each file declares their limits, and hands their tensors to the C++ code."""
