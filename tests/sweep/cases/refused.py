"""The classes that are refused by their names. Their folders hold no weights, so none can load."""

from sweep.case import Case

_NAMES_BY_REASON = {
    "makes only embeddings": [
        "FluxPriorReduxPipeline",
        "KandinskyPriorPipeline",
        "KandinskyV22PriorEmb2EmbPipeline",
        "KandinskyV22PriorPipeline",
        "StableCascadePriorPipeline",
        "WuerstchenPriorPipeline",
    ],
    "makes text": ["DiffusionGemmaPipeline", "LLaDA2Pipeline"],
    "makes proteins": ["RFD4ProteinaPipeline"],
    "edits only a picture that its `invert` method has read": [
        "LEditsPPPipelineStableDiffusion",
        "LEditsPPPipelineStableDiffusionXL",
    ],
    "takes a grid of example pictures": ["VisualClozeGenerationPipeline", "VisualClozePipeline"],
    "cannot be called, and has a method for each task": ["VersatileDiffusionPipeline"],
    "needs sentencepiece": ["KolorsImg2ImgPipeline", "KolorsPAGPipeline", "KolorsPipeline"],
    "needs opencv-python": ["ConsisIDPipeline"],
    "needs librosa": ["AudioDiffusionPipeline"],
    "needs note-seq": ["SpectrogramDiffusionPipeline"],
}

CASES = [
    Case(name, parts=None, refused=reason)
    for reason, names in _NAMES_BY_REASON.items()
    for name in names
]
