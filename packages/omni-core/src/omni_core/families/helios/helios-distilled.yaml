# Helios Distilled, 14B: the same, in six steps for every 33 frames.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: BestWishYsh/Helios-Distilled
    stage_init_timeout: 7200  # Its first start downloads tens of gigabytes.
platforms:
  cpu: &slow  # A step here can outlast the usual limit, and would count as a hang.
    stages: [{stage_id: 0, step_timeout: 86400}]
  reference: *slow
