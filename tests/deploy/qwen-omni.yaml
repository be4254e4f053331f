# The keys of vLLM-Omni's files for the Qwen Omni models, with values of our own, less `devices`.
connectors:
  local:
    name: SharedMemoryConnector
    extra: {initial_codec_chunk_frames: 2, codec_chunk_frames: 10, codec_left_context_frames: 25}
stages:
  - &common
    stage_id: 0
    max_num_seqs: 4
    max_num_batched_tokens: 4096
    gpu_memory_utilization: 0.4
    trust_remote_code: true
    enable_prefix_caching: false
    enforce_eager: true
    moe_backend: triton
    mm_processor_cache_gb: 0
    limit_mm_per_prompt: {audio: 4}
    default_sampling_params: {temperature: 0.0, top_p: 1.0, top_k: -1, max_tokens: 12, seed: 7}
  - <<: *common
    stage_id: 1
    input_connectors: {from_stage_0: local}
    default_sampling_params: {temperature: 0.7, top_k: 30, max_tokens: 6, repetition_penalty: 1.2}
  - <<: *common
    stage_id: 2
    input_connectors: {from_stage_1: local}
    enable_chunked_prefill: false
    enable_flashinfer_autotune: false
    async_scheduling: false
