"""The name under which a model goes into a file that may be shared."""

import pytest
from huggingface_hub import constants

from omni_core.checkpoints.public_name import public_name

SNAPSHOT = f"/home/ann/.cache/hub/models--org--model/snapshots/{'a' * 40}"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("org/model", "org/model"),
        ("org/model/unet/fast.safetensors", "org/model/fast"),
        ("org/model:Q4_K_M", "org/model/Q4_K_M"),
        ("clients/acme", "acme"),
        ("clients/acme/style.safetensors", "style"),
        ("/home/ann/models/sdxl-1.0/", "sdxl-1.0"),
        ("~/models/flux.Q4.GGUF", "flux.Q4"),
        (".", "project"),
        ("vae/..", "project"),
        (SNAPSHOT, "org/model"),
        (f"{SNAPSHOT}/unet/fast.safetensors", "org/model/fast"),
        ("https://ann:secret@example.org/org/model/my%20file.safetensors?token=a/b", "my file"),
    ],
)
def test_it_never_says_where_a_model_is_kept(source, name, tmp_path, monkeypatch):
    (tmp_path / "hub/models--org--model/snapshots").mkdir(parents=True)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    assert public_name(source) == name
