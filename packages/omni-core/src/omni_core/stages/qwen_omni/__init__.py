"""Qwen3-Omni and Qwen2.5-Omni, as three stages: Thinker, Talker and vocoder."""
