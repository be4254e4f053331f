"""Downloads the models that the clients' servers load."""

from omni_core import Omni

MODELS = (
    "voice-chat",
    "sentence-transformers/all-MiniLM-L6-v2",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
)

if __name__ == "__main__":
    for model in MODELS:
        Omni(model, platform="cpu").close()
