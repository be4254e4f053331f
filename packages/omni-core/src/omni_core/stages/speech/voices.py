"""Finds Piper's voices and their speakers, in a folder or on the hub. It imports nothing heavy."""

import os
import re
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from omni_core.checkpoints.cache import cached_snapshots
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import is_model_id, local_folder, open_model, refuse_revision
from omni_core.checkpoints.repository import Repository, read_json
from omni_core.options.speech import SPEAKER_SEPARATOR
from omni_core.plugin.errors import InputError, unknown

if TYPE_CHECKING:
    from omni_core.config.settings import Settings

HUB_VOICES = "rhasspy/piper-voices"
DEFAULT_VOICE = "en_US-ljspeech-medium"

_HUB_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w{1,64})-(x_low|low|medium|high)")
_HUB_LAYOUT = "*/*_*/*/*/*.onnx"  # language/locale/speaker/quality/voice
_MAX_SPEAKERS_LISTED = 12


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

    def parse(self, voice: str) -> tuple[str, str | None]:
        """Returns the voice and the speaker in "NAME" or "NAME:SPEAKER"."""
        if voice in self._local or SPEAKER_SEPARATOR not in voice:
            return self.check(voice), None
        name, _, speaker = voice.partition(SPEAKER_SEPARATOR)
        return self.check(name), speaker

    def check_speaker(self, name: str, speaker: str | int | None) -> None:
        """Refuses a speaker that a voice lacks, if that can be known without a download."""
        if speaker is not None and (graph := self._on_disk(name)):
            _speaker_number(graph, speaker)

    def speaker_number(self, name: str, speaker: str | int | None) -> int | None:
        """Returns the number of a voice's speaker. It downloads the voice if necessary."""
        if speaker is None:
            return None
        return _speaker_number(self._on_disk(name) or self.files(name)[0], speaker)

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
        graph = self._on_disk(name)
        return graph.stat().st_size if graph else None

    def check_exists(self, name: str) -> None:
        """Refuses a voice or revision that the hub lacks, without downloading the voice."""
        self.check(name)
        if not self._local:
            open_model(self._model, self._revision, partial(_find_voice, name))

    def _on_disk(self, name: str) -> Path | None:
        return (self._local or downloaded_voices(self._model, self._revision)).get(name)


def _speaker_number(graph: Path, speaker: str | int) -> int:
    """Looks a speaker up. Some voices name theirs with digits, so text is first tried as a name."""
    config = read_json(Path(f"{graph}.json"))
    numbers: dict[str, int] = config.get("speaker_id_map") or {}
    count = config.get("num_speakers", 1)
    positions = {str(number): number for number in range(count)}
    known = numbers | positions if isinstance(speaker, int) else positions | numbers
    if str(speaker) in known:
        return known[str(speaker)]
    if count == 1:
        raise InputError(f"{graph.stem} has only one speaker, so it has no {speaker!r:.80}.")
    near = get_close_matches(str(speaker)[:80], numbers, n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    names = ", ".join(list(numbers)[:_MAX_SPEAKERS_LISTED])
    by_name = f", or a name from `speaker_id_map` in {graph.name}.json, such as {names}"
    raise InputError(
        f"{graph.stem} has no speaker {speaker!r:.80}.{guess} Give a number from 0 to {count - 1}"
        f"{by_name if names else ''}."
    )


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
