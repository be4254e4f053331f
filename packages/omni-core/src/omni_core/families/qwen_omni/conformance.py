"""The request that `omni conform --family` sends to the seeded Qwen Omni checkpoints."""

from omni_core.testing.models import SampleRequest


def sample_request() -> SampleRequest:
    """Returns a short spoken answer's request. Seeded weights never stop, so both are limited."""
    talker = {"default_sampling_params": {"max_tokens": 8}}
    return SampleRequest(
        prompt="Tell me a story.",
        options={"max_tokens": 6},
        settings={"stage_overrides": {"1": talker}},
    )
