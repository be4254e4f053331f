"""The speech stage, which runs Piper voices."""
