# FastH3 on one A100 of 80 GB: 107 frames of 672x384 with sound, in four steps.
# Fetch the adapter into the working folder first, or give its path as --lora-path:
#   hf download FastVideo/FastVideo-FastH3-4-step-Preview-v1-LoRA \
#     dense-datafree/adapter_model.safetensors --local-dir fasth3
version: 1
stages:
  - stage_id: 0
    kind: diffusion
    model: MiniMaxAI/MiniMax-H3
    task_type: fl2va
    lora_path: fasth3/dense-datafree/adapter_model.safetensors
    diffusion_offload_config: {mode: module, components: [dit, text_encoder]}
    default_sampling_params: {width: 672, height: 384, num_frames: 107}
