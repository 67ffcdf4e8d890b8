"""Entry points of `steadfit review`: the web page, `--next`, `--apply` and `--export`."""

import csv
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path

from steadfit.core.progress import tqdm
from steadfit.data.privacy import check_output_is_gitignored
from steadfit.project.repository import require_project_root
from steadfit.review import tables
from steadfit.review.session import ReviewSession, open_review_session
from steadfit.runtime.errors import SteadfitError, pluralize
from steadfit.runtime.images.discovery import is_image_file
from steadfit.runtime.spreadsheets import escape_formula


def open_review_page(port: int, open_browser: bool) -> None:
    """Serve the review page until Ctrl-C. A `port` of 0 selects a free one."""
    from steadfit.review.server import serve_review_page  # a slow import

    with _open_project_session() as session:
        serve_review_page(session, port, open_browser)


def print_next_images(count: int) -> None:
    """Print the next `count` images to label, as CSV with columns `id` and `suggestion`."""
    with redirect_stdout(sys.stderr), _open_project_session() as session:
        entries = session.image_set.entries
        with tqdm(
            total=len(entries), desc="features", unit=" images", disable=None, leave=False
        ) as progress_bar:
            for _ in session.extract_features():
                progress_bar.update(session.features.ready_count - progress_bar.n)
        session.refit_probe()
        probe, csv_rows = session.probe, []
        for row, reason in session.sample_next_images(count):
            suggestion = probe.suggest_label(row) if probe and reason != "random" else None
            csv_rows.append((entries[row].sample.id, ";".join(suggestion or ())))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(("id", "suggestion"))
    writer.writerows(map(escape_formula, csv_row) for csv_row in csv_rows)


def apply_label_table(path: Path) -> None:
    """Record the labels and drops in the table at `path` as one event."""
    path = path.absolute()
    with _open_project_session() as session:
        edits = tables.read_label_edits(path, session.image_set, session.params.data)
        if edits:
            session.image_set.record_decisions(edits)
    drop_count = sum(edit.label is None for edit in edits)
    print(
        f"Recorded {pluralize(len(edits) - drop_count, 'label')} and "
        f"{pluralize(drop_count, 'drop')}. `dvc repro` applies them."
    )


def export_label_table(path: Path) -> None:
    """Write the current labels to `path` as CSV. Never overwrite an image or a source file."""
    if path.is_file() and is_image_file(str(path)):
        raise SteadfitError(f"{path} is an image. Pass --export the path of the CSV file to write.")
    check_output_is_gitignored(path, "--export")
    output_path = path.absolute()
    with _open_project_session() as session:
        source_path = session.params.data.source.resolve()
        if output_path.exists() and output_path.resolve().is_relative_to(source_path):
            raise SteadfitError(
                f"--export would overwrite {path}, which is in data.source. Choose another path."
            )
        labeled_count = tables.export_labels(output_path, session.image_set)
    image_count = len(session.image_set.entries)
    print(f"Wrote the labels of {labeled_count:,} of {pluralize(image_count, 'image')} to {path}.")


@contextmanager
def _open_project_session() -> Iterator[ReviewSession]:
    """Open a session in the project root, and add the decision log to the DVC cache on exit."""
    root = require_project_root()
    with chdir(root), open_review_session(root) as session:
        for note in session.notes:
            print(note, file=sys.stderr)
        try:
            yield session
        except BaseException:
            with suppress(SteadfitError):  # a full disk fails both; the first error names the cause
                session.image_set.store.add_log_to_dvc_cache()
            raise
        session.image_set.store.add_log_to_dvc_cache()
