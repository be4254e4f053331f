"""Finds a model's revisions in Hugging Face's cache, whose layout other libraries share."""

import re
import uuid
from contextlib import suppress
from pathlib import Path

MAIN = "main"
COMMIT = re.compile("[0-9a-f]{40}")


def snapshot_folder(model: str, commit: str) -> Path:
    """Returns where the files of one commit are cached, or would be."""
    return _model_folder(model) / "snapshots" / commit


def cached_commit(model: str, revision: str | None) -> str | None:
    """Returns the commit that a revision meant when the hub was last asked."""
    if revision and COMMIT.fullmatch(revision):
        return revision
    return _refs(model).get(revision or MAIN)


def cached_snapshots(model: str, revision: str | None) -> list[Path]:
    """Returns the folders that may serve a revision without the hub, the best first.

    A revision that was asked for has no stand-in. Otherwise earlier states of the main branch
    follow its latest, of which `omni plan` or a cut download may have left only a part.
    """
    latest = cached_commit(model, revision)
    folders = [snapshot_folder(model, latest)] if latest else []
    if revision is None:
        named_commits = set(_refs(model).values())
        snapshots = _model_folder(model).glob("snapshots/*")
        earlier = [folder for folder in snapshots if folder.name not in named_commits]
        folders += sorted(earlier, key=lambda folder: folder.stat().st_mtime, reverse=True)
    return [folder for folder in folders if folder.is_dir()]


def remember_commit(model: str, revision: str | None, commit: str) -> None:
    """Records what a revision means, which huggingface_hub does not when it is given a commit.

    A commit that was asked for is recorded too, so that it never stands in for the main branch.
    """
    name = revision or MAIN
    if _refs(model).get(name) == commit or not snapshot_folder(model, commit).is_dir():
        return
    ref = _model_folder(model) / "refs" / name
    temporary = _model_folder(model) / f"ref-{uuid.uuid4().hex}.tmp"
    with suppress(OSError):  # A shared cache may be read-only.
        ref.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_text(commit)
        temporary.replace(ref)


def _refs(model: str) -> dict[str, str]:
    folder = _model_folder(model) / "refs"
    refs = {}
    for file in folder.rglob("*"):
        with suppress(OSError, ValueError):  # It is a folder, or another process is replacing it.
            refs[file.relative_to(folder).as_posix()] = file.read_text().strip()
    return refs


def _model_folder(model: str) -> Path:
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / f"models--{model.replace('/', '--')}"
