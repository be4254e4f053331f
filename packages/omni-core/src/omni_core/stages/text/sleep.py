"""Puts the embedded engine to sleep: its weights go to the host, and its KV cache is dropped."""

from collections.abc import Callable

from omni_core.integrations.decoding.decoder import Decoder
from omni_core.integrations.parking import ParkedTensors
from omni_core.stages.text.blocks import BlockPool


def sleep_on_host(stage: object, decoder: Decoder, blocks: BlockPool) -> Callable[[], None]:
    """Frees what a stage and its decoder hold on the device, and returns what wakes them.

    No step may run meanwhile.
    """
    block_count = decoder.spare_block
    decoder.release()
    blocks.forget_prefixes()
    parked = ParkedTensors(stage, decoder.selector.platform)

    def wake() -> None:
        try:
            decoder.allocate(block_count)
            parked.restore()
        except BaseException:
            decoder.release()
            raise

    return wake
