"""Talks to the Hugging Face hub, and says what each of its failures means."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from omni_core.checkpoints import cache
from omni_core.checkpoints.errors import HubError, NoAccessError
from omni_core.checkpoints.repository import Repository
from omni_core.plugin.errors import OmniError, summarize

T = TypeVar("T")

_PARALLEL_DOWNLOADS = 8
_SIZES_SECONDS = 10
_HEADER_SECONDS = 30
_ABANDONED_SECONDS = 60
"""How long a request to the hub may go on after its caller has stopped waiting."""


class HubTimeoutError(HubError):
    """The hub did not answer in time. It may only be slow."""


def list_repository(model: str, revision: str | None, seconds: float) -> Repository:
    """Asks once which commit a revision means and which files it has, with no retries.

    All files then come from that commit, and only this listing can say that a file is absent.
    """
    # The library's time limit covers neither the name lookup nor an answer that trickles.
    ask = partial(HfApi().model_info, model, revision=revision, timeout=_ABANDONED_SECONDS)
    try:
        info = _in_background(ask).result(seconds)
        if not cache.COMMIT.fullmatch(info.sha or "") or info.siblings is None:
            raise ValueError("its answer lacks the commit or the files")
    except TimeoutError:
        raise HubTimeoutError(_unreachable(model, f"no answer in {seconds:g} s")) from None
    except Exception as error:
        raise _listing_error(model, revision, error) from error
    commit = str(info.sha)
    return Repository(
        name=model,
        folder=cache.snapshot_folder(model, commit),
        listing=frozenset(file.rfilename for file in info.siblings),
        downloader=partial(_download, model, commit),
    )


def file_sizes(repository: Repository) -> dict[str, int]:
    """Returns the bytes of each file of a repository that `list_repository` has listed."""
    model, commit = repository.name, repository.folder.name
    try:
        info = HfApi().model_info(
            model, revision=commit, files_metadata=True, timeout=_SIZES_SECONDS
        )
    except Exception as error:
        raise _listing_error(model, commit, error) from error
    sizes = {file.rfilename: file.size for file in info.siblings or () if file.size is not None}
    if not sizes:
        raise HubError(f"The hub does not say how large the files of {model!r} are.")
    return sizes


def file_start(repository: Repository, name: str, count: int) -> tuple[bytes, int]:
    """Returns the first bytes of a listed file, and its whole size. It caches nothing."""
    model = repository.name
    url = hf_hub_url(model, name, revision=repository.folder.name)
    headers = build_hf_headers()
    headers |= {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    start = bytearray()
    try:
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_HEADER_SECONDS
        ) as response:
            response.raise_for_status()
            extent = response.headers.get("Content-Range") or response.headers["Content-Length"]
            size = int(extent.rpartition("/")[2])
            for piece in response.iter_bytes():
                start += piece
                if len(start) >= count:  # A mirror may ignore the range, and send the whole.
                    break
    except Exception as error:
        raise _sending_error(model, name, error) from error
    return bytes(start[:count]), size


def _download(model: str, commit: str, names: list[str]) -> None:
    waiting = list(reversed(names))
    running: set[Future[None]] = set()
    while waiting or running:
        while waiting and len(running) < _PARALLEL_DOWNLOADS:
            running.add(_in_background(partial(_download_file, model, commit, waiting.pop())))
        finished, running = wait(running, return_when=FIRST_COMPLETED)
        for download in finished:
            download.result()


def _download_file(model: str, commit: str, name: str) -> None:
    try:
        hf_hub_download(model, name, revision=commit)
    except Exception as error:
        # The library wraps most failures in an error that only says that the file is not cached.
        is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if is_wrapped else error
        if isinstance(cause, OSError) and cause.errno and _status(cause) is None:
            raise HubError(
                f"Could not save {name} of {model!r} ({summarize(cause)}). Check the disk that "
                "holds the cache, or choose another with HF_HUB_CACHE."
            ) from error
        raise _sending_error(model, name, cause) from error


def _sending_error(model: str, name: str, cause: BaseException) -> OmniError:
    if _status(cause) in (401, 403):
        return _gated(model)
    return HubError(
        f"The hub failed to send {name} of {model!r} ({summarize(cause)}). Check the network, and "
        "try again."
    )


def _listing_error(model: str, revision: str | None, error: Exception) -> OmniError:
    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return _gated(model)
    if revision and status == 404 and not isinstance(error, errors.RepositoryNotFoundError):
        return NoAccessError(
            f"{model!r} has no revision {revision!r}. Give one of its branches, tags or commits, "
            "or leave `revision` out for its main branch."
        )
    if status in (401, 403, 404):
        return NoAccessError(
            f"{model!r} is not a folder, and Hugging Face has no such model open to you. "
            "Check the spelling; for a private or gated model, run `hf auth login`."
        )
    return HubError(_unreachable(model, summarize(error), revision))


def _unreachable(model: str, cause: str, revision: str | None = None) -> str:
    wanted = f"{model!r} at revision {revision!r}" if revision else repr(model)
    return (
        f"{wanted} is not fully downloaded, and Hugging Face cannot be reached ({cause}). Check "
        "the network and HF_HUB_OFFLINE, or give a local folder."
    )


def _gated(model: str) -> NoAccessError:
    return NoAccessError(
        f"{model!r} is gated. Ask for access at https://huggingface.co/{model}, and then run "
        "`hf auth login`."
    )


def _status(error: BaseException) -> int | None:
    response: Any = getattr(error, "response", None)
    return None if response is None else int(response.status_code)


def _in_background(function: Callable[[], T]) -> "Future[T]":
    """Runs a function on a daemon thread. An executor's would keep the process after Ctrl-C."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="omni-hub", daemon=True).start()
    return future
