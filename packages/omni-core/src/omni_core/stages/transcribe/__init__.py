"""The transcription stage, which runs Whisper."""
