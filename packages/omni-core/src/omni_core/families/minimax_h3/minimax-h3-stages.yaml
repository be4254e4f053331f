# MiniMax-H3 as encoder, denoiser and decoder, on two devices.
# The next request is encoded, and the last one decoded, while this one is denoised.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: &model MiniMaxAI/MiniMax-H3
    model_stage: encoder
    devices: "0"
  - stage_id: 1
    kind: diffusion
    model: *model
    model_stage: denoiser
    devices: "1"
  - stage_id: 2
    kind: diffusion
    model: *model
    model_stage: decoder
    devices: "0"
platforms:
  cpu: &one-process
    stages:
      - {stage_id: 0, devices: null}
      - {stage_id: 1, devices: null}
      - {stage_id: 2, devices: null}
  reference: *one-process
