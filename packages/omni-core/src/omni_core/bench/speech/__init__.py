"""The benchmarks of transcription and of voice chat, on speech whose words are known."""
