# Qwen-Image-Edit: changes a picture, or combines several, as a prompt says.
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: Qwen/Qwen-Image-Edit-2509
    stage_init_timeout: 7200  # Its first start downloads tens of gigabytes.
    # Without a negative prompt, even a blank one, the pipeline runs with no guidance.
    default_sampling_params: {negative_prompt: " "}
platforms:
  cpu: &slow  # A step here can outlast the usual limit, and would count as a hang.
    stages: [{stage_id: 0, step_timeout: 86400}]
  reference: *slow
