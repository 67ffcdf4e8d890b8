"""The model card of a packed model: its outputs, scores, architecture and licenses."""

import re
from pathlib import Path

import jinja2
from tabulate import tabulate

from steadfit import __version__
from steadfit.data.labels import get_label_reader_type
from steadfit.models.registry import PINNED_CHECKPOINTS
from steadfit.runtime.metadata import ModelMetadata
from steadfit.runtime.postprocess import format_number
from steadfit.runtime.predictor import Predictor

MetricValues = dict[str, float]


def render_model_card(
    name: str,
    package: str,
    predictor: Predictor,
    metrics_by_split: dict[str, MetricValues],
    audit_metrics: MetricValues,
) -> str:
    """Return MODEL_CARD.md for a wheel with the command `name` and the import name `package`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["escape_markdown"] = _escape_markdown
    environment.filters["format_number"] = format_number
    held_out_metrics = {
        split: metrics for split, metrics in metrics_by_split.items() if split != "train"
    }
    has_class_names = get_label_reader_type(predictor.card.task).has_class_names
    return environment.get_template("model_card.md").render(
        name=name,
        package=package,
        version=__version__,
        metadata=predictor.card,
        prediction_description=predictor.postprocessor.prediction_description,
        class_names=predictor.classes if has_class_names else (),
        miss_costs=predictor.postprocessor.calibration.get("miss_cost"),
        has_ood_detector=predictor.tells_unfamiliar,
        metrics_table=_format_metrics_table(held_out_metrics),
        leak_free_metrics={
            key: value for key, value in audit_metrics.items() if key.endswith("_without_leaks")
        },
        leaked_image_count=audit_metrics.get("leaked_test_images", 0),
        licenses=_get_weight_licenses(predictor.card),
    )


def _escape_markdown(text: str) -> str:
    """Collapse whitespace, and backslash-escape all ASCII punctuation."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(text.split()))


def _format_metrics_table(metrics_by_split: dict[str, MetricValues]) -> str:
    columns = metrics_by_split.values()
    keys = dict.fromkeys(key for metrics in columns for key in metrics)
    rows = [
        [
            f"`{key}`",
            *(format_number(metrics[key]) if key in metrics else "" for metrics in columns),
        ]
        for key in keys
    ]
    headers = ["", *metrics_by_split]
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True) if rows else ""


def _get_weight_licenses(metadata: ModelMetadata) -> dict[str, str]:
    """Return the license of each pretrained backbone in the model, by name."""
    if metadata.pretrained_sha256 is None:
        return {}
    architecture = metadata.architecture
    names = [member.name for member in architecture.members] or [architecture.name]
    licenses = {name: checkpoint.license for name, checkpoint in PINNED_CHECKPOINTS.items()}
    return {name: licenses.get(name, "see its publisher") for name in names}
