"""vLLM's CPU platform, with the process layout that it has on a GPU, and small blocks."""

import os
from unittest import mock

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 would need a Triton for CPUs.

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        vllm_config.cache_config.block_size = 16

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode

        parallel = vllm_config.parallel_config
        executor = parallel.distributed_executor_backend
        with mock.patch.dict(os.environ):
            super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend = executor
        parallel.worker_cls = "torch_platform.worker.TorchWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
