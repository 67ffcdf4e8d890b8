"""The prediction table of `predict` and `serve`: its columns, and CSV, JSON and text output."""

import json
from collections.abc import Iterable, Sequence
from typing import IO, Any

from . import spreadsheets
from .errors import SteadfitError
from .postprocess import Prediction
from .predictor import Predictor

PredictionRow = list[Any]


class TableLayout:
    """The table's columns: the path, the `top_k` predictions, and the out-of-distribution flag."""

    def __init__(self, predictor: Predictor, top_k: int, threshold: float) -> None:
        self._postprocessor = predictor.postprocessor
        self._has_ood_column = predictor.tells_unfamiliar
        self._threshold = threshold
        self._alternative_ranks = range(2, min(top_k, len(predictor.classes)) + 1)
        self.classes = predictor.classes

        columns = self._postprocessor.columns
        if "confidence" not in columns and (top_k > 1 or threshold > 0):
            raise SteadfitError(
                f"top-k is {top_k} and threshold is {threshold:g}, but this model outputs no "
                "confidences. Omit both options."
            )
        self.header = ["path", *columns]
        for rank in self._alternative_ranks:
            self.header += [f"{column}_{rank}" for column in columns]
        if self._has_ood_column:
            self.header.append("unfamiliar")

    def build_row(self, path: str | None, prediction: Prediction) -> PredictionRow:
        """Return one cell per column. Below the confidence threshold, `predicted` is None."""
        predicted, *other_cells = self._postprocessor.build_cells(prediction)
        if prediction.confidence is not None and prediction.confidence < self._threshold:
            predicted = None
        row = [path, predicted, *other_cells]
        alternatives = self._postprocessor.rank_alternatives(prediction)
        for _ in self._alternative_ranks:
            row += next(alternatives, ("", ""))
        if self._has_ood_column:
            row.append(prediction.unfamiliar)
        return row


def write_prediction_csv(file: IO[bytes], header: list[str], rows: Iterable[PredictionRow]) -> None:
    """Stream `rows` to `file` as CSV, with spreadsheet formulas escaped."""
    spreadsheets.write_escaped_csv(file, header, map(_format_booleans, rows))


def write_prediction_json(
    file: IO[bytes], header: list[str], rows: Iterable[PredictionRow]
) -> None:
    """Stream `rows` to `file` as a JSON array of objects, without holding them all in memory."""
    file.write(b"[")
    separator = ""
    for row in rows:
        row_json = json.dumps(dict(zip(header, row, strict=True)))
        file.write(f"{separator}\n  {row_json}".encode())
        separator = ","
    file.write(b"\n]\n")


def print_prediction_table(
    layout: TableLayout, rows: Iterable[PredictionRow], path_width: int
) -> None:
    """Print `rows` as aligned text. `path_width` is the first column's width in characters."""
    cell_width = max(12, *map(len, layout.classes))

    def print_row(cells: Sequence[str]) -> None:
        path, *other_cells = cells
        padded_cells = [path.ljust(path_width), *(cell.ljust(cell_width) for cell in other_cells)]
        print("  ".join(padded_cells).rstrip())

    print_row(layout.header)
    for row in map(_format_booleans, rows):
        named_cells = zip(layout.header, row, strict=True)
        print_row([_format_cell(column, cell) for column, cell in named_cells])


def _format_booleans(row: PredictionRow) -> PredictionRow:
    """Replace booleans with their JSON spelling, `true` or `false`."""
    return [json.dumps(cell) if isinstance(cell, bool) else cell for cell in row]


def _format_cell(column: str, cell: Any) -> str:
    if isinstance(cell, float) and column.startswith("confidence"):
        return f"{cell:.4f}"
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")  # already rounded to the model's precision
    if cell is None and column == "predicted":
        return "(abstained)"
    return cell or "-"
