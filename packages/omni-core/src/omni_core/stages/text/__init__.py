"""The text stage, and its two engines."""
