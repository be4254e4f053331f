# Qwen2.5-Omni: reads text, pictures and sound, and answers in text and speech, on one device.
version: 1
stages:
  - stage_id: 0
    kind: text
    model: &model Qwen/Qwen2.5-Omni-7B
    # Its makers say that speech needs these very words.
    system_prompt: >-
      You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of
      perceiving auditory and visual inputs, as well as generating text and speech.
    default_sampling_params: {max_tokens: 2048}
  - {stage_id: 1, kind: talker, model: *model}
  - {stage_id: 2, kind: vocoder, model: *model}
