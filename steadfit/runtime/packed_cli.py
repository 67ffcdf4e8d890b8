"""The Predictor and the CLI of a package built by `steadfit pack`.

The CLI uses Click, which uvicorn already depends on. Typer would add 17 MB.
"""

import sys
from pathlib import Path

import click

from . import predictor
from .errors import handle_cli_errors
from .predict_command import PredictCommand
from .serving import DEFAULT_HOST, DEFAULT_PORT

MODEL_FILENAME = "model.onnx"  # in the directory that contains the package's copy of the runtime
_PATH_TYPE = click.Path(path_type=Path)


class Predictor(predictor.Predictor):
    """A predictor for the model bundled with this package."""

    def __init__(self) -> None:
        super().__init__(Path(__file__).parents[1] / MODEL_FILENAME)


def main() -> None:
    with handle_cli_errors():
        cli()


@click.group(context_settings={"show_default": True})
def cli() -> None:
    """Run this package's model on images."""


@cli.command()
@click.argument("paths", nargs=-1, required=True, type=_PATH_TYPE)
@click.option("--csv", "csv_path", type=_PATH_TYPE, help="Write predictions to this CSV file.")
@click.option("--json", "json_path", type=_PATH_TYPE, help="Write predictions to this JSON file.")
@click.option("--top-k", default=1, type=click.IntRange(1), help="Number of classes per image.")
@click.option(
    "--threshold", default=0.0, type=click.FloatRange(0, 1), help="Abstain below this confidence."
)
def predict(
    paths: tuple[Path, ...],
    csv_path: Path | None,
    json_path: Path | None,
    top_k: int,
    threshold: float,
) -> None:
    """Predict labels for image files or directories. Exit with 1 if any is unreadable."""
    failure_count = PredictCommand(Predictor(), csv_path, json_path).run(paths, top_k, threshold)
    if failure_count > 0:
        sys.exit(1)


@cli.command()
@click.option("--host", default=DEFAULT_HOST, help="0.0.0.0 accepts remote connections.")
@click.option(
    "--port", default=DEFAULT_PORT, type=click.IntRange(0, 65535), help="0 selects a free port."
)
def serve(host: str, port: int) -> None:
    """Serve predictions over HTTP, with a web page for uploading images."""
    from .serving import server  # slow to import

    server.serve_model(Predictor(), host, port)
