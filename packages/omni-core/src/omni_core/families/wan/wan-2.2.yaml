# Wan 2.2, two transformers of 14B: text to 720p video.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
    stage_init_timeout: 7200  # Its first start downloads tens of gigabytes.
    default_sampling_params:
      width: 1280
      height: 720
      num_inference_steps: 40
      guidance_scale: 4.0
      guidance_scale_2: 3.0
platforms:
  cpu: &slow  # A step here can outlast the usual limit, and would count as a hang.
    stages: [{stage_id: 0, step_timeout: 86400}]
  reference: *slow
