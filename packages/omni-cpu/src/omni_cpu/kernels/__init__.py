"""One file for each kernel: its limits, and how tensors become buffers."""
