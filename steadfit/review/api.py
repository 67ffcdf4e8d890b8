"""HTTP routes of the review page. Requests identify an image by its row index, never by a path."""

import mimetypes
from pathlib import Path
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException

from steadfit.formats.decisions import AnnotationEvent
from steadfit.review import views
from steadfit.review.background import BackgroundWorker
from steadfit.review.image_set import EditConflictError, LabelEdit
from steadfit.review.pipeline_run import PipelineRunner
from steadfit.review.previews import PreviewRenderer
from steadfit.review.session import ReviewSession
from steadfit.review.views import JsonObject
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.serving.error_handlers import register_error_handlers

QUEUE_SIZE = 20
MAX_ISSUES_PER_RESPONSE = 50
MAX_IMAGES_PER_EDIT_RESPONSE = 10 * views.PAGE_SIZE


class RequestBody(BaseModel):
    """Base of the JSON request bodies: no unknown keys, and no type coercion."""

    model_config = ConfigDict(extra="forbid", strict=True)


class AnnotationItem(RequestBody):
    """A new label for the image at row `image`. A `label` of None drops the image."""

    image: int
    label: list[str] | None
    expected_event_number: int | None = None  # the `last_event_number` that the page displayed


class DecisionRequest(RequestBody):
    """Annotations to record as one event."""

    items: list[AnnotationItem] = Field(min_length=1)
    is_from_queue: bool = False  # False if the user selected the images


class QueueRequest(RequestBody):
    """A request for the next items of a queue, excluding `skipped_rows`."""

    skipped_rows: list[int] = []


class LabelNameRequest(RequestBody):
    """A rename of a class or tag. An `old_name` of None adds `new_name`."""

    old_name: str | None = None
    new_name: str


class UndoRequest(RequestBody):
    event_id: str


def create_app(
    session: ReviewSession, worker: BackgroundWorker, pipeline_runner: PipelineRunner
) -> FastAPI:
    """Create the app that serves the JSON API, the image previews and the static files."""
    app = FastAPI(openapi_url=None)
    _add_query_routes(app, session, worker)
    _add_edit_routes(app, session, worker)
    _add_preview_routes(app, session)
    register_error_handlers(app)

    @app.exception_handler(EditConflictError)
    def handle_edit_conflict(_: Request, error: EditConflictError) -> Response:
        return JSONResponse({"error": str(error)}, 409)

    @app.post("/api/train")
    def start_pipeline() -> None:
        pipeline_runner.start()

    @app.get("/api/train")
    def get_pipeline_status() -> JsonObject:
        log = "\n".join(pipeline_runner.log_lines.copy())
        return {
            "status": pipeline_runner.status,
            "log": log,
            "comparison": pipeline_runner.comparison,
        }

    # The Windows registry may map .js to another media type.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _add_query_routes(app: FastAPI, session: ReviewSession, worker: BackgroundWorker) -> None:
    @app.get("/api/state")
    def get_state() -> JsonObject:
        return views.build_state_view(session, worker)

    @app.post("/api/queue")
    def list_queue_items(body: QueueRequest) -> list[JsonObject]:
        items = session.sample_next_images(QUEUE_SIZE, set(body.skipped_rows))
        return [views.build_image_view(session, row) | {"reason": reason} for row, reason in items]

    @app.post("/api/issues")
    def list_issues(body: QueueRequest) -> list[JsonObject]:
        skipped_rows, entries = set(body.skipped_rows), session.image_set.entries
        issues = [issue for issue in session.list_issues() if issue.rows[0] not in skipped_rows]

        def has_exact_duplicates(rows: tuple[int, ...]) -> bool:
            return len({entries[row].image_info.content_hash for row in rows}) < len(rows)

        return [
            {
                "kind": kind,
                "images": [views.build_image_view(session, row) for row in rows],
                "is_exact_duplicate": has_exact_duplicates(rows),
            }
            for kind, rows in issues[:MAX_ISSUES_PER_RESPONSE]
        ]

    @app.get("/api/browse")
    def browse_images(query: Annotated[views.BrowseQuery, Query()]) -> JsonObject:
        _validate_row(session, query.similar_to or 0)
        return views.build_browse_view(session, query)

    @app.get("/api/confusion")
    def get_confusion_matrix() -> list[JsonObject]:
        return views.build_confusion_view(session)


def _add_edit_routes(app: FastAPI, session: ReviewSession, worker: BackgroundWorker) -> None:
    image_set = session.image_set

    def finish_edit(event: AnnotationEvent) -> JsonObject:
        """Request a refit, and return `event` with the affected images and the new state."""
        worker.request_refit()
        rows = image_set.list_affected_rows(event)[:MAX_IMAGES_PER_EDIT_RESPONSE]
        images = [views.build_image_view(session, row) for row in rows]
        state = views.build_state_view(session, worker)
        return {"event": views.build_event_view(event), "images": images, "state": state}

    @app.post("/api/decide")
    def record_decisions(body: DecisionRequest) -> JsonObject:
        edits = [
            LabelEdit(
                row=_validate_row(session, item.image),
                label=item.label,
                is_random_sample=body.is_from_queue,
                expected_event_number=item.expected_event_number,
            )
            for item in body.items
        ]
        return finish_edit(image_set.record_decisions(edits))

    @app.post("/api/label-name")
    def save_label_name(body: LabelNameRequest) -> JsonObject:
        if body.old_name is None:
            return finish_edit(image_set.add_label_name(body.new_name))
        return finish_edit(image_set.rename_label(body.old_name, body.new_name))

    @app.post("/api/undo")
    def undo_event(body: UndoRequest) -> JsonObject:
        return finish_edit(image_set.undo_event(body.event_id))


def _add_preview_routes(app: FastAPI, session: ReviewSession) -> None:
    renderer = PreviewRenderer(session)

    @app.get("/images/{row}/{size}")
    def get_preview(row: int, size: Literal["small", "large", "full"]) -> Response:
        content, media_type = renderer.render_preview(_validate_row(session, row), size)
        headers = {"Cache-Control": "private, max-age=3600"}
        return Response(content, media_type=media_type, headers=headers)

    @app.get("/heatmaps/{row}")
    def get_heatmap(row: int) -> Response:
        if views.is_suggestion_hidden(session, _validate_row(session, row)):
            raise SteadfitError(f"Image {row} is a holdout image. Label it to see its heatmap.")
        content, media_type = renderer.render_heatmap(row)
        return Response(content, media_type=media_type)


def _validate_row(session: ReviewSession, row: int) -> int:
    """Return `row`, or raise HTTP 404 if it is out of range."""
    image_count = len(session.image_set.entries)
    if not 0 <= row < image_count:
        raise HTTPException(404, f"Image index {row} is out of range 0 to {image_count - 1}.")
    return row
