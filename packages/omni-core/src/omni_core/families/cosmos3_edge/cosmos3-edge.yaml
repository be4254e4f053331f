# Cosmos3 Edge: text, or a picture and text, to 480p video, on a small device.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: nvidia/Cosmos3-Edge
    stage_init_timeout: 7200  # Its first start downloads several gigabytes.
platforms:
  cpu: &slow  # A step here can outlast the usual limit, and would count as a hang.
    stages: [{stage_id: 0, step_timeout: 86400}]
  reference: *slow
