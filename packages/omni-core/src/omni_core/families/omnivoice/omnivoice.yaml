# OmniVoice: speaks over 600 languages, in a voice cloned from a few seconds of speech.
version: 1
stages:
  - stage_id: 0
    kind: speech
    model: k2-fsa/OmniVoice
    transcribe_model: openai/whisper-small
platforms:  # The makers' own Whisper hears more languages well, but is slow on a CPU.
  cuda: &accelerator
    stages: [{stage_id: 0, transcribe_model: openai/whisper-large-v3-turbo}]
  rocm: *accelerator
  npu: *accelerator
  xpu: *accelerator
