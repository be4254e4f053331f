"""Finds and runs Piper's voices. piper-tts is GPL, so it is optional and imported on first use."""

import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omni_core.checkpoints.cache import cached_snapshots
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import is_model_id, local_folder, open_model, refuse_revision
from omni_core.checkpoints.repository import Repository, read_json
from omni_core.plugin.errors import InputError, OmniError, summarize, unknown

if TYPE_CHECKING:
    from torch import Generator

    from omni_core.config.settings import Settings
    from omni_core.media.samples import Samples

HUB_VOICES = "rhasspy/piper-voices"
DEFAULT_VOICE = "en_US-ljspeech-medium"
MAX_PHONEMES = 400
"""The most phonemes in one call of the model, at normal speed. That is about 25 s of sound, which
takes about 450 MB to make. Numbers and symbols can make many phonemes from a short sentence."""
_SHORT_CALL_IDS = 200  # Each phoneme takes two ids, so this is about 6 s of sound at normal speed.

_HUB_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w{1,64})-(x_low|low|medium|high)")
_HUB_LAYOUT = "*/*_*/*/*/*.onnx"  # language/locale/speaker/quality/voice
_MIN_PEAK = 1e-3
_NOISE_LENGTH = 262139  # A prime, so that no two channels line up when it is read round again.
_ESPEAK_LOCK = threading.Lock()


def is_voice_model(model: str) -> bool:
    """Returns whether a model is Piper's collection, a voice's .onnx file or a folder of those."""
    return model == HUB_VOICES or model.endswith(".onnx") or bool(_local_voices(model))


def _may_be_hub_collection(model: str) -> bool:
    is_path = model.endswith(".onnx") or local_folder(model) is not None
    return "/" in model and not is_path and is_model_id(model)


def _local_voices(model: str) -> dict[str, Path]:
    """Returns the graph of each voice in a file or folder on this disk, by the voice's name."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111  Path's own raises for an unknown user.
    try:
        if path.is_file():
            return {path.stem: path} if path.suffix == ".onnx" else {}
        if not model:
            return {}
        configs = [*path.glob("*.onnx.json"), *path.glob(f"{_HUB_LAYOUT}.json")]
        files = [config.with_suffix("") for config in configs]
    except (OSError, ValueError):
        return {}
    return {file.stem: file for file in sorted(files)}


def downloaded_voices(model: str, revision: str | None) -> dict[str, Path]:
    """Returns the graph of each voice that is in the hub's cache, by the voice's name.

    It searches every snapshot, since a voice stays in the one that was the latest when it was
    downloaded.
    """
    graphs: list[Path] = []
    for snapshot in cached_snapshots(model, revision):
        graphs += snapshot.glob(_HUB_LAYOUT)
    complete = [file for file in graphs if file.is_file() and Path(f"{file}.json").is_file()]
    complete.sort(key=lambda file: file.lstat().st_mtime)
    return {file.stem: file for file in complete if _HUB_NAME.fullmatch(file.stem)}


def _language(graph: Path) -> list[str]:
    """Returns the code of a voice's language, and its English name if the voice gives one."""
    with suppress(InputError, LookupError, TypeError):
        config = read_json(Path(f"{graph}.json"))
        if "language" in config:
            return [config["language"][key] for key in ("code", "name_english")]
        return [config["espeak"]["voice"]]
    return []


class VoiceCatalog:
    """Finds the voices of one model by their names, in a folder or on the hub."""

    def __init__(self, model: str, settings: "Settings | None" = None) -> None:
        self._model = model
        self._local = _local_voices(model)
        self._revision = settings.revision if settings else None
        if settings and settings.variant:
            raise InputError("Piper's voices have no variants. Remove `variant`.")
        if self._local:
            refuse_revision(model, self._revision)
        elif not _may_be_hub_collection(model):
            raise InputError(
                f"{model!r} holds no Piper voice. Give {HUB_VOICES}, a voice's .onnx file with its "
                ".onnx.json beside it, or a folder of those."
            )
        self.default = DEFAULT_VOICE
        if self._local and DEFAULT_VOICE not in self._local:
            self.default = next(iter(self._local))

    def check(self, name: object) -> str:
        """Returns the name, after refusing one that cannot be a voice of this model."""
        if self._local and (not isinstance(name, str) or name not in self._local):
            raise unknown("voice", name, self._local)
        if not isinstance(name, str) or not (self._local or _HUB_NAME.fullmatch(name)):
            raise InputError(f"{name!r} is not a voice's name. Give one such as {DEFAULT_VOICE}.")
        return name

    def downloaded(self) -> dict[str, list[str]]:
        """Returns the voices that need no download, each with the names of its language."""
        files = self._local or downloaded_voices(self._model, self._revision)
        return {name: _language(files[name]) for name in sorted(files)}

    def files(self, name: str) -> tuple[Path, Path]:
        """Returns a voice's ONNX graph and its configuration, which it downloads if necessary."""
        self.check(name)
        graph = self._local.get(name)
        if graph is None and self._revision is None:  # A named branch may have moved on.
            graph = downloaded_voices(self._model, None).get(name)
        graph = graph or open_model(self._model, self._revision, partial(_download_voice, name))
        return graph, Path(f"{graph}.json")

    def size(self, name: str) -> int | None:
        """Returns the bytes of a voice's graph, or None if it is not on this disk."""
        graph = (self._local or downloaded_voices(self._model, self._revision)).get(name)
        return graph.stat().st_size if graph else None

    def check_exists(self, name: str) -> None:
        """Refuses a voice or revision that the hub lacks, without downloading the voice."""
        self.check(name)
        if not self._local:
            open_model(self._model, self._revision, partial(_find_voice, name))


def _find_voice(name: str, repository: Repository) -> str:
    locale, language, speaker, quality = next(_HUB_NAME.finditer(name)).groups()
    graph = f"{language}/{locale}/{speaker}/{quality}/{name}.onnx"
    if not (repository.has(graph) and repository.has(f"{graph}.json")):
        raise MissingFileError(
            f"{repository.name} has no voice {name!r}. Choose one from "
            f"https://huggingface.co/{HUB_VOICES}, such as {DEFAULT_VOICE}."
        )
    return graph


def _download_voice(name: str, repository: Repository) -> Path:
    graph = _find_voice(name, repository)
    repository.download([graph, f"{graph}.json"])
    return repository.folder / graph


def require_piper() -> None:
    """Imports Piper with ONNX Runtime's telemetry off, or says how to install it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read on import.
    try:
        import onnx  # noqa: F401
        import onnxruntime
        import piper  # noqa: F401
    except ImportError as error:
        raise OmniError(
            f"Speech needs piper-tts, which is GPL-3.0 and so optional ({summarize(error)}). "
            "Install `omni-core[piper]`."
        ) from error
    onnxruntime.disable_telemetry_events()


class Voice:
    """A Voice is one loaded Piper model, which turns sentences into seeded speech."""

    def __init__(self, graph: Path, config: Path) -> None:
        require_piper()
        import onnx
        import onnxruntime
        import torch
        from piper import PiperConfig, PiperVoice

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # ONNX Runtime would otherwise keep the memory of its longest call for good.
        options.enable_mem_pattern = False
        self._free_memory = onnxruntime.RunOptions()
        self._free_memory.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        try:
            self._config = PiperConfig.from_dict(json.loads(config.read_bytes()))
            model = onnx.load_model_from_string(graph.read_bytes())
            self._noise_inputs = _take_noise_as_input(model.graph)
            self.session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:
            raise InputError(
                f"Could not load the voice {graph} ({summarize(error)}). Download or copy it "
                "again, with its .onnx.json."
            ) from error
        if self._config.phoneme_type == "pinyin":  # Piper would fetch one to the current folder.
            raise InputError(f"{graph.stem} needs a pinyin model. Choose another voice.")
        self._piper = PiperVoice(session=self.session, config=self._config)
        self.sample_rate: int = self._config.sample_rate

    def phrases(self, sentence: str, speed: float = 1.0) -> list[list[int]]:
        """Returns the phoneme ids for each call of the model. A wordless text needs none."""
        # Piper reads "[[" as markup. espeak stops at a NUL, and takes \x01 for a command.
        text = re.sub(r"[\x00-\x1f\x7f\ud800-\udfff]", " ", sentence)
        text = re.sub(r"\[(?=\[)|\](?=\])", r"\g<0> ", text)
        with _ESPEAK_LOCK:
            groups = self._piper.phonemize(text)
        # A call's memory grows with the length of its sound, so slow speech needs short phrases.
        limit = int(MAX_PHONEMES * min(speed, 1))
        phrases = []
        for phonemes in groups:
            for phrase in _split_between_words(phonemes, limit):
                if any(phoneme.isalpha() for phoneme in phrase):
                    phrases.append(self._piper.phonemes_to_ids(phrase))
        return phrases

    def say(self, ids: list[int], speed: float, generator: "Generator") -> "Samples":
        """Returns the sound of one phrase, with its peak at 1."""
        import numpy as np
        import torch

        config = self._config
        scales = [config.noise_scale, config.length_scale / speed, config.noise_w_scale]
        inputs: dict[str, Any] = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),
        }
        if config.num_speakers > 1:
            inputs["sid"] = np.array([getattr(config, "default_speaker_id", 0)], np.int64)
        for name in self._noise_inputs:
            noise = torch.randn(_NOISE_LENGTH, generator=generator, dtype=torch.float32)
            inputs[name] = noise.numpy()
        # Short calls reuse each other's memory, since getting it anew takes a tenth of their time.
        run_options = self._free_memory if len(ids) / speed > _SHORT_CALL_IDS else None
        sound: Samples = self.session.run(None, inputs, run_options)[0].reshape(-1)
        peak = np.abs(sound).max()
        if not np.isfinite(peak):
            raise OmniError("The voice made NaN or infinity. Download or copy it again.")
        return sound / np.float32(max(peak, _MIN_PEAK))  # Piper normalises in the same way.


def _split_between_words(phonemes: list[str], limit: int) -> Iterator[list[str]]:
    while len(phonemes) > limit:
        end = next((i for i in range(limit, 0, -1) if phonemes[i] == " "), limit)
        yield phonemes[:end]
        phonemes = phonemes[end:]
    yield phonemes


def _take_noise_as_input(graph: Any) -> list[str]:
    """Makes each random node read a new input, and returns their names.

    ONNX Runtime seeds such a node once for each session. How much noise it needs is known only in
    the middle of a run, so it takes that much from the start of the input, going round if it must.
    """
    from onnx import TensorProto, helper

    make = helper.make_node
    names: list[str] = []
    for index, node in reversed(list(enumerate(graph.node))):
        if not node.op_type.startswith("Random"):
            continue
        is_standard = all(attribute.name == "dtype" for attribute in node.attribute)
        if node.op_type != "RandomNormalLike" or not is_standard:
            raise InputError(f"its node {node.name} draws noise in a way that cannot be seeded")
        name = f"noise{len(names)}"
        like = node.input[0]
        output = node.output[0]
        names.append(name)
        graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [_NOISE_LENGTH]))
        del graph.node[index]
        steps = [
            make("Constant", [], [f"{name}.0"], value_int=0),
            make("Constant", [], [f"{name}.1"], value_int=1),
            make("Constant", [], [f"{name}.length"], value_int=_NOISE_LENGTH),
            make("Size", [like], [f"{name}.size"]),
            make("Shape", [like], [f"{name}.shape"]),
            make("Range", [f"{name}.0", f"{name}.size", f"{name}.1"], [f"{name}.count"]),
            make("Mod", [f"{name}.count", f"{name}.length"], [f"{name}.places"]),
            make("Gather", [name, f"{name}.places"], [f"{name}.flat"]),
            make("Reshape", [f"{name}.flat", f"{name}.shape"], [output]),
        ]
        for step in reversed(steps):
            graph.node.insert(index, step)
    return names
