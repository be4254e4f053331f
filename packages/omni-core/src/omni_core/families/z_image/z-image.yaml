# Z-Image Turbo: text to pictures in eight steps.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: Tongyi-MAI/Z-Image-Turbo
    stage_init_timeout: 7200  # Its first start downloads tens of gigabytes.
    # The pipeline's own defaults are for the base model. Turbo is distilled, and takes no guidance.
    default_sampling_params: {num_inference_steps: 8, guidance_scale: 0}
platforms:
  cpu: &slow  # A step here can outlast the usual limit, and would count as a hang.
    stages: [{stage_id: 0, step_timeout: 86400}]
  reference: *slow
