"""Downloading a file over HTTP, and resuming after a timeout or a dropped connection."""

import sys
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

import pooch
import requests
from urllib3.exceptions import ReadTimeoutError

from steadfit.core.io import open_atomic
from steadfit.runtime.errors import summarize_error

_MAX_STALLED_ATTEMPTS = 3  # consecutive attempts without progress


class DownloadError(Exception):
    """A download failed. The message is the cause."""


def download_file(url: str, output_path: Path) -> None:
    """Download `url` to `output_path` atomically, resuming with range requests."""
    with open_atomic(output_path) as file:
        max_offset, stalled_attempts = 0, 0
        while True:
            try:
                _download_remaining_bytes(url, file)
                return
            except requests.RequestException as error:
                stalled_attempts = 0 if file.tell() > max_offset else stalled_attempts + 1
                max_offset = max(max_offset, file.tell())
                is_retryable = max_offset > 0 or _is_read_timeout(error)
                if not is_retryable or stalled_attempts == _MAX_STALLED_ATTEMPTS:
                    raise DownloadError(summarize_error(error)) from error
                print(f"{url} was interrupted after {file.tell():,} bytes. Retrying.")


def _download_remaining_bytes(url: str, file: IO[bytes]) -> None:
    def truncate_on_full_response(response: requests.Response, **_: Any) -> None:
        # A server may ignore the Range header and send the entire file.
        if response.status_code == HTTPStatus.OK:
            file.seek(0)
            file.truncate()

    headers = {"Accept-Encoding": "identity"}  # otherwise Range would count compressed bytes
    if file.tell() > 0:
        headers["Range"] = f"bytes={file.tell()}-"
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(),
        headers=headers,
        hooks={"response": truncate_on_full_response},
    )
    downloader(url, file, None)


def _is_read_timeout(error: requests.RequestException) -> bool:
    if isinstance(error, requests.ReadTimeout):
        return True
    # During the response body, requests wraps a timeout in ConnectionError.
    return isinstance(error.__context__, ReadTimeoutError)
