"""Fetch and verify pinned weights, from the model hub or from `weights_folder`."""

import errno
import math
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from steadfit.core.io import DISK_FULL_ERRNOS, compute_sha256, get_workspace_root
from steadfit.models.registry import PINNED_CHECKPOINTS
from steadfit.runtime.errors import SteadfitError, format_list, pluralize, summarize_error

_WEIGHTS_FILE_NAME = "model.safetensors"
_MAX_RETRY_DELAY_SECONDS = 20  # the hub client retries up to five times, and logs each delay
_DISK_ERRNOS = (*DISK_FULL_ERRNOS, errno.EACCES, errno.EROFS)
_RERUN_HINT = "run the command again"


class HubError(SteadfitError):
    """A failed request to the model hub, with its root cause and a remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}, so {remedy}.")
        self.cause, self.remedy = cause, remedy


class WeightsSource(NamedTuple):
    """The location of pretrained weights."""

    directory: Path | None = None  # None for the model hub

    def fetch_file(self, model_name: str) -> Path | None:
        """Return a pinned model's verified weights file, or None if its library downloads them."""
        if model_name in PINNED_CHECKPOINTS and self.directory:
            return _find_in_directory(model_name, self.directory)
        if model_name in PINNED_CHECKPOINTS:
            return _fetch_from_hub(model_name)
        if self.directory:
            raise SteadfitError(
                f"weights_folder supports only {', '.join(PINNED_CHECKPOINTS)}, whose hashes are "
                f"pinned. For {model_name}, set it back to none."
            )
        if model_name.startswith("timm/"):  # timm downloads from the hub itself
            _limit_hub_retry_delay()
        return None


def _find_in_directory(model_name: str, directory: Path) -> Path:
    # A queued experiment runs in a copy of the project, which lacks git-ignored files.
    search_root = get_workspace_root() / directory.expanduser()
    for path in (search_root, *sorted(search_root.rglob("*.safetensors"))):
        if _has_pinned_hash(model_name, path):
            return path
    raise SteadfitError(
        f"weights_folder: {directory} holds no .safetensors file with the SHA-256 of {model_name}, "
        f"{PINNED_CHECKPOINTS[model_name].sha256}. Put this file there: "
        f"{_get_weights_url(model_name)}"
    )


def _fetch_from_hub(model_name: str) -> Path:
    """Download and verify the pinned revision. A cached revision needs no network."""
    revision = PINNED_CHECKPOINTS[model_name].revision
    try:
        path = _download_hub_file(model_name, _WEIGHTS_FILE_NAME, revision)
    except HubError as error:
        remedies = [
            error.remedy,
            f"download {_get_weights_url(model_name)} elsewhere, and set weights_folder to the "
            "directory that contains it",
            "set model=convnet, which needs no download, but is far less accurate on photos",
        ]
        raise SteadfitError(
            f"Cannot download the weights of {model_name}: {error.cause}.\n"
            f"Possible fixes:{format_list(remedies)}"
        ) from error
    if not _has_pinned_hash(model_name, path):
        raise SteadfitError(
            f"{path.resolve()} does not have the SHA-256 of {model_name}. Delete it, and "
            f"{_RERUN_HINT}."
        )
    return path


def _has_pinned_hash(model_name: str, path: Path) -> bool:
    return path.is_file() and compute_sha256(path) == PINNED_CHECKPOINTS[model_name].sha256


def _get_weights_url(model_name: str) -> str:
    revision = PINNED_CHECKPOINTS[model_name].revision
    return f"https://huggingface.co/{model_name}/resolve/{revision}/{_WEIGHTS_FILE_NAME}"


def _download_hub_file(repository: str, file_name: str, revision: str) -> Path:
    import huggingface_hub  # a slow import

    if not huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision):
        print(f"Downloading {repository} from the model hub")
        _limit_hub_retry_delay()
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))
    except Exception as error:  # the hub client and its transports have no common base class
        raise (to_hub_error(error) or _diagnose_local_error(error)) from error


def _limit_hub_retry_delay() -> None:
    """Install a response hook, since the hub client sleeps for any delay that a server requests."""
    import huggingface_hub

    hooks = huggingface_hub.get_session().event_hooks["response"]
    if _check_retry_delay not in hooks:
        hooks.append(_check_retry_delay)


def _check_retry_delay(response: Any) -> None:
    delay_seconds = _parse_retry_delay(response)
    if response.is_error and delay_seconds > _MAX_RETRY_DELAY_SECONDS:
        cause = _diagnose_http_status(response.status_code).cause
        delay = pluralize(math.ceil(delay_seconds / 60), "minute")
        raise HubError(cause, f"wait {delay}, and {_RERUN_HINT}")


def _parse_retry_delay(response: Any) -> int:
    """Return the delay in seconds that `response` requests, as the hub client parses it."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    limit = parse_ratelimit_headers(response.headers)
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS and limit and limit.remaining == 0:
        return limit.reset_in_seconds
    retry_after = response.headers.get("Retry-After", "").strip()
    return int(retry_after) if retry_after.isdecimal() else 0


def to_hub_error(error: Exception) -> HubError | None:
    """Return a HubError for the HTTP response that caused `error`, or None if there was none.

    The hub client reports some HTTP errors as connection errors, with the response in `__cause__`.
    """
    if isinstance(error, HubError):
        return HubError(error.cause, error.remedy)
    for candidate in (error, error.__cause__):
        response = getattr(candidate, "response", None)
        if response is not None:
            return _diagnose_http_status(response.status_code)
    return None


def _diagnose_local_error(error: Exception) -> HubError:
    """Return a HubError for a failure without an HTTP response: offline mode, disk or network."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    cause = error.__cause__ or error
    if isinstance(cause, OfflineModeIsEnabled):
        remedy = f"unset HF_HUB_OFFLINE, connect to the network once, and {_RERUN_HINT}"
        return HubError("HF_HUB_OFFLINE is set, and the file is not in the hub's cache", remedy)
    if isinstance(error, OSError) and error.errno in _DISK_ERRNOS:
        remedy = f"set HF_HOME to a writable directory with free space, and {_RERUN_HINT}"
        return HubError(summarize_error(error).rstrip("."), remedy)
    remedy = f"connect to the network once, and {_RERUN_HINT}"
    return HubError(summarize_error(cause).rstrip("."), remedy)


def _diagnose_http_status(status: int) -> HubError:
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        cause = "the model hub is rate-limiting your IP address"
        remedy = f"wait a few minutes, or log in with `hf auth login`, and {_RERUN_HINT}"
    elif status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        cause = "the model hub or a proxy denied the request"
        remedy = "unset a stale HF_TOKEN (the file is public), or ask your network administrator"
    elif status == HTTPStatus.NOT_FOUND:
        cause = "the model hub does not have the file"
        remedy = f"if HF_ENDPOINT names a mirror, unset it, and {_RERUN_HINT}"
    else:
        cause = "the model hub is unavailable"
        remedy = f"wait a few minutes, and {_RERUN_HINT}"
    return HubError(f"{cause} (HTTP {status})", remedy)
