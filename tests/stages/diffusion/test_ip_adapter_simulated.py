"""An IP-Adapter's image encoder is offloaded with the text encoders."""

import pytest

from omni_core import Omni, explain
from omni_core.testing.seeded import picture
from support import adapters, models

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("offload", ["module", "layer"])
def test_the_image_encoder_leaves_the_device(simulated, offload, tmp_path):
    pipeline = models.stable_diffusion_pipeline()
    file = adapters.save_unet_adapter(tmp_path / "adapter.safetensors", pipeline.unet)
    adapters.save_encoder(tmp_path / "image_encoder")
    pipeline.load_ip_adapter(str(tmp_path), "", file.name)
    expected = adapters.stock_pictures(pipeline, ip_adapter_image=picture(1))
    with Omni(pipeline, offload=offload) as omni:
        for _ in range(2):
            found = adapters.omni_pictures(omni, ip_adapter_image=picture(1))
            assert adapters.distance(found, expected) <= 1
        assert f"image_encoder: {offload} offload" in str(explain(omni))
