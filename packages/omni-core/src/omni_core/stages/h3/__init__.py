"""MiniMax-H3: video with sound, from diffusers' modular pipeline."""
