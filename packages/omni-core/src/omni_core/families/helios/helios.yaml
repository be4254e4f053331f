# Helios Base, 14B: text, a picture or a video to a long video, at the best quality.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: BestWishYsh/Helios-Base
    stage_init_timeout: 7200  # Its first start downloads tens of gigabytes.
platforms:
  cpu: &slow  # A step here can outlast the usual limit, and would count as a hang.
    stages: [{stage_id: 0, step_timeout: 86400}]
  reference: *slow
