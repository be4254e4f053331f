# MiniMax-H3: video with sound, from text or from a first and a last frame.
# For references, add --task-type ref2va.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: MiniMaxAI/MiniMax-H3
    offload: auto
