"""Exception handlers that give every error response the JSON body `{"error": MESSAGE}`."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from ..errors import SteadfitError


# The class name is released as an OpenAPI schema name.
class Refusal(BaseModel):
    """The body of an error response."""

    error: str


def register_error_handlers(app: FastAPI) -> None:
    """Make `app` respond to user, HTTP and validation errors with a `Refusal` body."""

    @app.exception_handler(SteadfitError)
    async def handle_user_error(_: Request, error: SteadfitError) -> Response:
        return JSONResponse({"error": str(error)}, HTTPStatus.BAD_REQUEST)

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        location = ascii(".".join(map(str, first_error["loc"])))
        reason = "unknown name" if first_error["type"] == "extra_forbidden" else first_error["msg"]
        message = f"The request is invalid at {location}: {reason}."
        return JSONResponse({"error": message}, HTTPStatus.UNPROCESSABLE_ENTITY)
