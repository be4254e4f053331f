"""How much memory there is, and tensors that live in files."""
