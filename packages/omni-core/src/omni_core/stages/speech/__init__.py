"""The speech stage, which runs Piper voices, and the reading of text that other voices share."""
