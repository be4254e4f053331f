"""Decides what a loaded model's weights hold and where they live: LoRA, offload, host memory."""
