"""The prediction server's routes and their OpenAPI schema."""

import asyncio
import base64
import io
from concurrent.futures import Executor
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from PIL.Image import DecompressionBombError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from ..images.bit_depth import to_pil_image
from ..images.decoding import (
    CAMERA_RAW_MESSAGE,
    DECODE_ERRORS,
    UnreadableImage,
    is_camera_raw,
    map_readable_images,
    open_image,
)
from ..postprocess import Prediction
from ..prediction_table import TableLayout
from ..predictor import Predictor
from .error_handlers import Refusal, register_error_handlers
from .uploads import Upload, UploadLimiter, is_multipart_form

MAX_UPLOAD_PIXELS = 64_000_000  # bounds memory, as each core decodes one image at a time

_PAGE_PATH = Path(__file__).with_name("page.html")
# The page may load nothing from another origin.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'"
)
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {
    "type": "object",
    "properties": {"images": {"type": "array", "items": _FILE_SCHEMA}},
}
_REQUEST_BODY_SCHEMA = {
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE_SCHEMA},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
    },
}


class PredictOptions(BaseModel, extra="forbid"):
    """The query parameters of /predict. A misspelled one is an error."""

    top_k: int = Field(1, ge=1)
    threshold: float = Field(0, ge=0, le=1)


# The class names of response models are released as OpenAPI schema names.
class Answer(BaseModel, extra="allow"):
    """One prediction, with the columns of `predict`. top_k adds predicted_2, confidence_2, etc."""

    path: str | None = Field(description="The file name in the multipart form.")
    predicted: str | float | None = Field(
        description="The class, the value, or tags joined by `;`. null if the model abstains."
    )
    confidence: float | None = Field(None, description="Calibrated. Only for classes and tags.")
    low: float | None = Field(None, description="The lower bound of a value's 90% interval.")
    high: float | None = Field(None, description="The upper bound of a value's 90% interval.")
    unfamiliar: bool | None = Field(None, description="Whether the image is out of distribution.")


class Health(BaseModel):
    """The server's status, with the model's task and a description of its outputs."""

    status: str = "ok"
    task: str
    model: str


def create_app(predictor: Predictor, executor: Executor) -> FastAPI:
    """Create the application, which decodes images and runs `predictor` on `executor`."""
    # FastAPI's documentation pages are disabled, because they load scripts from a CDN.
    app = FastAPI(title="An image model from steadfit", docs_url=None, redoc_url=None)
    register_error_handlers(app)
    upload_limiter = UploadLimiter()
    page_html = _PAGE_PATH.read_text(encoding="utf-8")

    @app.post(
        "/predict",
        response_model=Answer | list[Answer],
        responses={"4XX": {"model": Refusal}, 503: {"model": Refusal}},
        openapi_extra={"requestBody": _REQUEST_BODY_SCHEMA},
    )
    async def predict(request: Request, options: Annotated[PredictOptions, Query()]) -> Response:
        """Return one prediction for an image body, or a list with one per file for a form."""
        layout = TableLayout(predictor, options.top_k, options.threshold)
        loop = asyncio.get_running_loop()

        def predict_row(upload: Upload) -> dict[str, Any]:
            row = layout.build_row(upload.name, _predict_upload(predictor, upload))
            return dict(zip(layout.header, row, strict=True))

        async with upload_limiter.receive_uploads(request) as uploads:
            futures = [loop.run_in_executor(executor, predict_row, upload) for upload in uploads]
            try:
                rows = [await future for future in futures]
            finally:  # if one file fails, skip those that have not started
                for future in futures:
                    future.cancel()
        return JSONResponse(rows if is_multipart_form(request) else rows[0])

    # `name` determines the released OpenAPI operation id.
    @app.get("/health", name="health")
    async def get_health() -> Health:
        return Health(task=predictor.card.task, model=predictor.postprocessor.describe_outputs())

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
        return HTMLResponse(page_html, headers=headers)

    # The page requests this before each prediction, since a restart can change the model.
    @app.get("/page/layout", include_in_schema=False)
    async def get_page_layout() -> dict[str, Any]:
        postprocessor = predictor.postprocessor
        return {
            "description": postprocessor.describe_outputs(),
            "columns": postprocessor.columns,
            "confidenceTitle": postprocessor.confidence_title,
        }

    # For formats that browsers cannot display, such as HEIC and TIFF.
    @app.post("/page/preview", include_in_schema=False)
    async def create_preview(request: Request) -> Response:
        async with upload_limiter.receive_uploads(request) as uploads:
            loop = asyncio.get_running_loop()
            png = await loop.run_in_executor(executor, _render_preview, predictor, uploads[0])
        return Response(png, media_type="image/png")

    return app


def _predict_upload(predictor: Predictor, upload: Upload) -> Prediction:
    return predictor.predict(_load_upload(predictor, upload))


def _render_preview(predictor: Predictor, upload: Upload) -> bytes:
    """Return the model's input for `upload`, as a PNG."""
    to_pil_image(_load_upload(predictor, upload)).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def _load_upload(predictor: Predictor, upload: Upload) -> np.ndarray:
    """Decode and preprocess `upload`. Raise an HTTP error that names it if that fails."""
    name = upload.name or "The request body"
    if is_camera_raw(name):
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, f"{name}: {CAMERA_RAW_MESSAGE}.")
    if _has_too_many_pixels(upload.content):
        message = f"{name}: larger than the limit of {MAX_UPLOAD_PIXELS:,} pixels."
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    [result] = map_readable_images(predictor.card.preprocessing.load, [upload.content])
    if isinstance(result, UnreadableImage):
        encoding = _detect_encoding(upload.content)
        reason = (
            f"{encoding}, not an image. Send the file's own bytes" if encoding else result.reason
        )
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, f"{name}: {reason}.")
    return result


def _detect_encoding(content: bytes) -> str | None:
    """Name the encoding that a client wrapped around an image, if `content` has a known one."""
    if content.startswith(b"\x1f\x8b"):
        return "gzip data"
    if content.lstrip().startswith((b"{", b"[", b'"')):
        return "JSON"
    payload = content.rpartition(b";base64,")[2]  # after a data URL's prefix
    with suppress(*DECODE_ERRORS), open_image(base64.b64decode(payload)):
        return "base64 text"
    return None


def _has_too_many_pixels(content: bytes) -> bool:
    """Check the size in the image's header, without decoding its pixels."""
    try:
        with open_image(content) as image:
            return image.width * image.height > MAX_UPLOAD_PIXELS
    except DECODE_ERRORS as error:  # any other error is reported when the image is decoded
        return isinstance(error, DecompressionBombError)
