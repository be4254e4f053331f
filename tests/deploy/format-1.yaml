# Frozen: every later release must read this file as it is. Add a new file for a new format.
version: 1
async_chunk: false
dtype: float32
max_restarts: 5
connectors:
  near: {name: SharedMemoryConnector, extra: {codec_chunk_frames: 25}}
edges:
  - {from: 1, to: 3}
stages:
  - {stage_id: 0, kind: transcribe, model: ears, language: no}
  - stage_id: 1
    kind: text
    model: mind
    engine: embedded
    system_prompt: Réponds brièvement.
    kv_cache_memory_bytes: 64MiB
    replayable: false
    moe_backend: triton
    default_sampling_params: {temperature: 0.5, max_tokens: 32}
    input_connectors: {from_stage_0: near}
    engine_args: {max_model_len: 512}
  - stage_id: 2
    kind: speech
    model: mouth
    voice: alto
    inputs: [1]
    step_timeout: 60
    runtime: {devices: "0, 1", num_replicas: 2, env: {RELEASE: 1.10}}
  - stage_id: 3
    kind: diffusion
    model: hand
    diffusion_offload_config: {mode: layer, components: [dit]}
    vae_tiling: 256
    lora_path: ink.safetensors
    lora_scale: 0.5
    cache_backend: first_block_cache
    cache_config: {threshold: 1e-1}
platforms:
  cuda:
    stages: [{stage_id: 1, dtype: float16}]
