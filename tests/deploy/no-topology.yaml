# The keys of vLLM-Omni's files for the Qwen Omni models, with values of our own.
pipeline: three_part_speaker
model_runner: v2
connectors:
  local:
    name: SharedMemoryConnector
    extra: {initial_codec_chunk_frames: 2, codec_chunk_frames: 10, codec_left_context_frames: 5}
  remote: {name: MooncakeTransferEngineConnector, extra: {host: auto}}
  fabric: {name: MoriTransferEngineConnector}
stages:
  - &common
    stage_id: 0
    devices: "0"
    max_num_seqs: 8
    max_num_batched_tokens: 4096
    gpu_memory_utilization: 0.4
    trust_remote_code: true
    moe_backend: triton
    mm_processor_cache_gb: 0
    limit_mm_per_prompt: {audio: 2}
    default_sampling_params: {temperature: 0.2, top_k: -1, seed: 7, detokenize: true}
  - <<: *common
    stage_id: 1
    devices: "1"
    input_connectors: {from_stage_0: local}
    output_connectors: {to_stage_2: remote}
  - stage_id: 2
    devices: "1"
    enforce_eager: false
    enable_prefix_caching: false
    enable_chunked_prefill: false
    enable_flashinfer_autotune: false
    async_scheduling: false
platforms:
  musa:
    {model_runner: v1, stages: [{stage_id: 1, hf_overrides: {quantization_config: null}}]}
  rocm:
    stages: [{stage_id: 2, enforce_eager: true}]
  xpu:
    stages:
      - stage_id: 0
        devices: "2,3"
        tensor_parallel_size: 2
        max_cudagraph_capture_size: 0
        compilation_config: {cudagraph_mode: PIECEWISE}
        env: {SAMPLER: "0"}
