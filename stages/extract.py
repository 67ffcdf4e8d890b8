"""Read data.source, split it, and pack each split into one array."""

from pathlib import Path

from steadfit.core import stage
from steadfit.core.io import get_workspace_root, write_json
from steadfit.core.params import Params
from steadfit.core.plotting import write_chart_csv
from steadfit.core.processes import count_physical_cores
from steadfit.data.decoding import ImageDecoder
from steadfit.data.extraction import extract_dataset
from steadfit.data.labels import resolve_task_name
from steadfit.data.privacy import check_source_is_gitignored
from steadfit.data.sample_grid import plot_sample_grid
from steadfit.data.sources import open_source
from steadfit.data.validation.trainability import validate_for_review, validate_for_training
from steadfit.formats.dataset import Split
from steadfit.formats.decisions import DECISIONS_PATH, Decisions, parse_events
from steadfit.runtime.errors import SteadfitError

PREPARED_DIRECTORY = Path("data/prepared")


def main(params: Params) -> None:
    check_source_is_gitignored(params.data.source)
    worker_count = count_physical_cores() if params.num_workers == "auto" else params.num_workers
    decoder = ImageDecoder(worker_count, get_workspace_root() / "runs/decoded")
    decision_log = read_decision_log()
    events = [] if decision_log is None else parse_events(decision_log, DECISIONS_PATH)
    decisions = Decisions.from_events(events, resolve_task_name(params.data))
    validate_manifest = validate_for_review if decisions.events else validate_for_training
    with open_source(params.data, validate_manifest) as manifest:
        result = extract_dataset(manifest, params.data, PREPARED_DIRECTORY, decoder, decisions)

    train = Split.load(PREPARED_DIRECTORY, "train", verify_images=False)
    rows_by_category = result.label_reader.group_rows_by_category(train.labels, train.labels)
    plot_sample_grid(Path("plots/samples.png"), train, rows_by_category)
    write_chart_csv(
        Path("plots/class_counts.csv"),
        ("class", *result.category_counts),
        zip(result.category_names, *result.category_counts.values(), strict=True),
    )
    image_counts = result.split_sizes | {
        "unlabelled": result.unlabeled_count,
        "skipped": len(result.skip_reasons),
    }
    write_json(
        Path("metrics/extract.json"),
        {"classes": len(result.label_reader.classes), "images": image_counts},
    )
    print(result.format_summary())
    if other_tasks := {event.task for event in events} - {resolve_task_name(params.data)}:
        print(f"Your decisions for data.task={' and '.join(sorted(other_tasks))} do not apply.")
    # Otherwise DVC would record these outputs under the hash of the newer log.
    if read_decision_log() != decision_log:
        raise SteadfitError(f"{DECISIONS_PATH} changed while extract ran. Run the command again.")


def read_decision_log() -> bytes | None:
    """Return the log of review decisions, or None. Raise if DVC tracks one that is missing."""
    if DECISIONS_PATH.exists():
        return DECISIONS_PATH.read_bytes()
    if Path(f"{DECISIONS_PATH}.dvc").exists():
        raise SteadfitError(f"{DECISIONS_PATH} is missing. Run `dvc pull`, or `steadfit review`.")
    return None


if __name__ == "__main__":
    stage.run_stage(main, __file__)
