# Hears a question and answers it aloud.
version: 1
stages:
  - stage_id: 0
    kind: transcribe
    model: openai/whisper-tiny
  - stage_id: 1
    kind: text
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    system_prompt: You are a voice assistant. Answer in a few short, plain sentences.
    default_sampling_params:
      max_tokens: 128
  - stage_id: 2
    kind: speech
    model: rhasspy/piper-voices
    voice: en_US-ljspeech-medium
