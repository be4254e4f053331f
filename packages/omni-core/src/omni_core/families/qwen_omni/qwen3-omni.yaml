# Qwen3-Omni: reads text, pictures and sound, and answers in text and speech, on two devices.
# On one device, give the model's id in place of this recipe.
version: 1
connectors:
  chunks:
    name: SharedMemoryConnector
    extra: {initial_codec_chunk_frames: 4, codec_chunk_frames: 25, codec_left_context_frames: 25}
stages:
  - stage_id: 0
    kind: text
    model: &model Qwen/Qwen3-Omni-30B-A3B-Instruct
    devices: "0"
    default_sampling_params: {max_tokens: 2048}
  - stage_id: 1
    kind: talker
    model: *model
    devices: "1"
    input_connectors: {from_stage_0: chunks}
  - stage_id: 2
    kind: vocoder
    model: *model
    devices: "1"
    input_connectors: {from_stage_1: chunks}
platforms:
  cpu: &one-process
    stages:
      - {stage_id: 0, devices: null}
      - {stage_id: 1, devices: null}
      - {stage_id: 2, devices: null}
  reference: *one-process
  npu:
    stages:
      - {stage_id: 0, devices: "0,1", tensor_parallel_size: 2}
      - {stage_id: 1, devices: "2"}
      - {stage_id: 2, devices: "2"}
  xpu:
    stages:
      - {stage_id: 0, devices: "0,1,2,3", tensor_parallel_size: 4}
      - {stage_id: 1, devices: "4"}
      - {stage_id: 2, devices: "4"}
