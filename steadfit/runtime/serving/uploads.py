"""Reading of uploaded images, with size and concurrency limits that bound the server's memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

MAX_REQUEST_BYTES = 32 * 2**20
MAX_FORM_FILES = 64
# A request is pending from its arrival until its predictions are computed.
MAX_PENDING_REQUESTS = 256
MAX_PENDING_BYTES = 256 * 2**20
UPLOAD_TIMEOUT_SECONDS = 60


class Upload(NamedTuple):
    """One uploaded file."""

    name: str | None  # the file name in a multipart form; None for a raw body
    content: bytes


class _InMemoryFormParser(MultiPartParser):
    """Starlette's parser spools large files to disk, and accepts a form that is cut off."""

    spool_max_size = MAX_REQUEST_BYTES
    has_closing_boundary = False

    def on_end(self) -> None:
        self.has_closing_boundary = True


class UploadLimiter:
    """Limits pending requests and bytes. It runs only on the event loop, so it needs no lock."""

    def __init__(self) -> None:
        self._pending_request_count = 0
        self._pending_byte_count = 0

    @asynccontextmanager
    async def receive_uploads(self, request: Request) -> AsyncIterator[list[Upload]]:
        """Read the files in `request`, which counts as pending until the block exits."""
        received_byte_count = 0

        async def receive_message() -> Message:
            nonlocal received_byte_count
            message = await request.receive()
            chunk_size = len(message.get("body", b""))
            received_byte_count += chunk_size
            self._pending_byte_count += chunk_size
            self._check_limits(received_byte_count)
            return message

        self._pending_request_count += 1
        try:
            self._check_limits(int(request.headers.get("content-length", 0)))
            yield await _read_uploads(Request(request.scope, receive_message))
        finally:
            self._pending_request_count -= 1
            self._pending_byte_count -= received_byte_count

    def _check_limits(self, request_byte_count: int) -> None:
        if request_byte_count > MAX_REQUEST_BYTES:
            message = f"The request body exceeds the limit of {MAX_REQUEST_BYTES:,} bytes."
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        if (
            self._pending_request_count > MAX_PENDING_REQUESTS
            or self._pending_byte_count > MAX_PENDING_BYTES
        ):
            message = "Too many requests are pending. Retry in a second."
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": "1"})


def is_multipart_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def _read_uploads(request: Request) -> list[Upload]:
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            if is_multipart_form(request):
                return await _read_form_uploads(request)
            return [Upload(None, await request.body())]
    except (TimeoutError, ClientDisconnect) as error:
        message = f"The request body was not received within {UPLOAD_TIMEOUT_SECONDS} seconds."
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from error


async def _read_form_uploads(request: Request) -> list[Upload]:
    parser = _InMemoryFormParser(request.headers, request.stream(), max_files=MAX_FORM_FILES)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, error.message) from error
    uploads = []
    try:
        if not parser.has_closing_boundary:
            message = "The multipart form is truncated: it has no closing boundary."
            raise HTTPException(HTTPStatus.BAD_REQUEST, message)
        for field_name, value in form.multi_items():
            if isinstance(value, str):
                raise HTTPException(
                    HTTPStatus.UNPROCESSABLE_ENTITY,
                    f"Field {field_name} is text, not a file. With curl, put @ before the path.",
                )
            uploads.append(Upload(value.filename, await value.read()))
    finally:
        await form.close()
    if not uploads:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, "The form contains no file.")
    return uploads
