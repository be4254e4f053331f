"""The benchmark of the text engine against llama.cpp, on the same GGUF files."""
