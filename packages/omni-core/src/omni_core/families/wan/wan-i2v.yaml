# Wan 2.1, 14B: a picture and text to 480p video.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
    stage_init_timeout: 7200  # Its first start downloads tens of gigabytes.
platforms:
  cpu: &slow  # A step here can outlast the usual limit, and would count as a hang.
    stages: [{stage_id: 0, step_timeout: 86400}]
  reference: *slow
