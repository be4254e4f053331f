"""Finds and reads Kokoro's voices, which are the files `voices/NAME.bin` beside its model."""

import re
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from omni_core.api import InputError
from omni_core.checkpoints.cache import cached_snapshots
from omni_core.checkpoints.errors import MissingFileError
from omni_core.checkpoints.find import local_folder, open_model
from omni_core.checkpoints.repository import Repository
from omni_core.families.kokoro.phonemes import LANGUAGES
from omni_core.plugin.errors import unknown

DEFAULT_VOICE = "af_heart"
STYLE_WIDTH = 256
_NAME = re.compile(r"[a-z][fm](?:_\w{1,64})?")
_UNSUPPORTED_LANGUAGES = {"j": "Japanese", "z": "Mandarin"}


class KokoroVoices:
    """KokoroVoices are those of one model. Each is downloaded when it is first used."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._model = model
        self._revision = revision
        self._folder = local_folder(model)

    def on_disk(self) -> dict[str, Path]:
        """Returns the file of each voice that can be used without a download."""
        folders = [self._folder] if self._folder else cached_snapshots(self._model, self._revision)
        files = [file for folder in reversed(folders) for file in folder.glob("voices/*.bin")]
        usable = [file for file in files if _NAME.fullmatch(file.stem) and file.is_file()]
        return {file.stem: file for file in usable if file.stem[0] in LANGUAGES}

    def default(self) -> str:
        """Returns the makers' default voice, or the first one of a folder that lacks it."""
        names = self.on_disk() if self._folder else {}
        return DEFAULT_VOICE if DEFAULT_VOICE in names else min(names, default=DEFAULT_VOICE)

    def check(self, name: str) -> str:
        """Returns the name, after refusing one that cannot be spoken. It asks no hub."""
        if _NAME.fullmatch(name) and name[0] in _UNSUPPORTED_LANGUAGES:
            raise InputError(
                f"{name} speaks {_UNSUPPORTED_LANGUAGES[name[0]]}, for which omni has no "
                f"phonemizer that suits Kokoro. Choose another voice, such as {DEFAULT_VOICE}."
            )
        if self._folder and (names := self.on_disk()) and name not in names:
            raise unknown("voice", name, names)
        if not (_NAME.fullmatch(name) and name[0] in LANGUAGES):
            raise InputError(f"{name!r:.80} is not a Kokoro voice. Give one such as af_heart.")
        return name

    def styles(self, name: str) -> NDArray[np.float32]:
        """Returns a voice's style vectors, of which there is one for each length of phrase."""
        file = self.on_disk().get(name)
        file = file or open_model(self._model, self._revision, partial(_download, name))
        data = file.read_bytes()
        is_whole = len(data) > 0 and len(data) % (4 * STYLE_WIDTH) == 0
        if not (is_whole and np.isfinite(np.frombuffer(data, "<f4")).all()):
            raise InputError(f"The voice {file} is damaged. Download or copy it again.")
        return np.frombuffer(data, "<f4").reshape(-1, STYLE_WIDTH)


def find_voice(name: str, repository: Repository) -> str:
    """Returns the name of a voice's file, or refuses a voice that the model lacks."""
    file = f"voices/{name}.bin"
    if repository.has(file):
        return file
    if names := [Path(other).stem for other in repository.files("voices")]:
        raise MissingFileError(str(unknown("voice", name, names)))
    raise MissingFileError(
        f"{repository.name} lacks {file}, and has no other voice. Give a folder that has the "
        "model's files, with its voices in voices/."
    )


def _download(name: str, repository: Repository) -> Path:
    return repository.path(find_voice(name, repository))
