# HiDream-I1 Dev, 17B: the same, in 28 steps without guidance.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: HiDream-ai/HiDream-I1-Dev
    stage_init_timeout: 7200  # Its first start downloads tens of gigabytes.
    default_sampling_params: {num_inference_steps: 28, guidance_scale: 0, flow_shift: 6}
platforms:
  cpu: &slow  # A step here can outlast the usual limit, and would count as a hang.
    stages: [{stage_id: 0, step_timeout: 86400}]
  reference: *slow
