"""Refuses the pipeline classes that no request could run, going by the class's name alone."""

import re

from omni_core.plugin import InputError

_CALL_IT = "Load it with diffusers, and call it after optimize()."
_REASONS = {
    "(Kandinsky(V22)?|StableCascade|Wuerstchen)Prior(Emb2Emb)?Pipeline": (
        "makes only embeddings, for its decoder. Give the decoder's checkpoint, as the combined "
        "pipeline that has both."
    ),
    "FluxPriorReduxPipeline": f"makes only embeddings, for another pipeline. {_CALL_IT}",
    "(DiffusionGemma|LLaDA2)Pipeline": f"makes text, and no pictures, video or sound. {_CALL_IT}",
    "RFD4ProteinaPipeline": f"makes proteins, and no pictures, video or sound. {_CALL_IT}",
    "LEditsPPPipeline.*": f"edits only a picture that its `invert` method has read. {_CALL_IT}",
    "VisualCloze(Generation)?Pipeline": (
        f"takes a grid of example pictures, which a request cannot hold. {_CALL_IT}"
    ),
    "LTX2HDRPipeline": f"makes linear HDR frames, and omni's videos have 8 bits. {_CALL_IT}",
    "LTX2(DFRTemporalRefine|VideoDiffusionDecode)Pipeline|SanaWMLTX2Refiner": (
        f"takes the latents of another pipeline, and no picture or video. {_CALL_IT}"
    ),
    "VersatileDiffusionPipeline": (
        "cannot be called, and has a method for each task. In model_index.json, name one task's "
        "class, such as VersatileDiffusionTextToImagePipeline."
    ),
}
"""By a pattern of class names, the rest of a sentence that starts with the name, and a remedy."""
_FAULTY_RELEASE = "0.43."
_FAULTS = {
    "BlipDiffusionControlNetPipeline": "it calls a method that transformers 5 does not have",
    "BlipDiffusionPipeline": "it calls a method that transformers 5 does not have",
    "EasyAnimateControlPipeline": "it gives its own `encode_prompt` an argument that is not there",
    "I2VGenXLPipeline": "it reads a part of CLIP that transformers 5 does not have",
    "MusicLDMPipeline": "it misreads what CLAP returns in transformers 5",
    "VersatileDiffusionDualGuidedPipeline": "its UNet gives its blocks an argument that they lack",
}
"""By class, why every call of it fails in that release of diffusers."""
_PACKAGES = {"opencv": "opencv-python", "note_seq": "note-seq"}


def check_runnable(class_name: str) -> None:
    """Refuses a pipeline whose input or output omni has no form for, or that lacks a package."""
    import diffusers
    from diffusers.utils import DummyObject
    from diffusers.utils.import_utils import BACKENDS_MAPPING

    for pattern, reason in _REASONS.items():
        if re.fullmatch(pattern, class_name):
            raise InputError(f"{class_name} {reason}")
    if class_name in _FAULTS and diffusers.__version__.startswith(_FAULTY_RELEASE):
        raise InputError(
            f"{class_name} fails in diffusers {diffusers.__version__}, since "
            f"{_FAULTS[class_name]}. Try a later diffusers, or another model."
        )
    # diffusers exports a placeholder for a class that needs a package which is not installed.
    placeholder = getattr(diffusers, class_name, None)
    if isinstance(placeholder, DummyObject):
        missing = [name for name in placeholder._backends if not BACKENDS_MAPPING[name][0]()]
        packages = " and ".join(_PACKAGES.get(name, name) for name in missing)
        raise InputError(f"{class_name} needs {packages}, which is not installed. Install it.")
