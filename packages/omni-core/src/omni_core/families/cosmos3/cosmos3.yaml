# Cosmos3 Nano: text, or a picture and text, to 720p video, with sound if asked.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: nvidia/Cosmos3-Nano
    stage_init_timeout: 7200  # Its first start downloads tens of gigabytes.
    # The makers' schedule for 720p video. The checkpoint's own scheduler has another.
    default_sampling_params: {flow_shift: 10}
platforms:
  cpu: &slow  # A step here can outlast the usual limit, and would count as a hang.
    stages: [{stage_id: 0, step_timeout: 86400}]
  reference: *slow
