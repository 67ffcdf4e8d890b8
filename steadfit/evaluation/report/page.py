"""Rendering the report's template. Jinja escapes every name, and images are data URLs."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from steadfit.evaluation.audit import AuditFindings, DuplicatePair
from steadfit.evaluation.plots.task_plots import get_task_presentation
from steadfit.evaluation.results import EvaluationResults, SampleRef, SplitResult
from steadfit.evaluation.warnings import collect_warnings
from steadfit.models.cam import overlay_heatmap
from steadfit.runtime.errors import wrap_read_errors
from steadfit.runtime.images.bit_depth import to_pil_image
from steadfit.runtime.metadata import ModelMetadata
from steadfit.runtime.postprocess import format_number
from steadfit.tasks.calibration import CoveragePoint, compute_coverage_curve

MAX_GALLERY_IMAGES = 16
MAX_DISPLAYED_PAIRS = 8
THUMBNAIL_SIZE = 112

HeatmapGrid = list[list[float]] | None


@dataclass(frozen=True)
class GalleryImage:
    url: str
    id: str
    split: str
    label: str
    caption: str


def render_report(
    results: EvaluationResults,
    findings: AuditFindings,
    metadata: ModelMetadata,
    plot_paths: dict[str, Path],
    heatmaps: list[HeatmapGrid],
    has_ood_detector: bool,
    test_ood_fraction: float | None,
) -> str:
    """Return the report's HTML. `heatmaps` has a grid for each of the most confident errors."""
    primary_result = findings.get_leak_free_primary_result(results)
    test_result = results.split_results.get("test")
    pairs = findings.duplicate_pairs
    template_name = get_task_presentation(results.task.name).report_template_name
    template = _create_environment().get_template(template_name)
    return template.render(
        results=results,
        task=results.task,
        metadata=metadata,
        scores=primary_result.scores,
        raw_scores=primary_result.uncalibrated.scores,
        leaked_count=len(results.primary_result.index) - len(primary_result.index),
        test_scores=test_result.scores if test_result else None,
        warnings=collect_warnings(results),
        has_ood_detector=has_ood_detector,
        test_ood_fraction=test_ood_fraction,
        coverage=_compute_coverage(results),
        figures=_collect_figure_urls(results, primary_result, plot_paths),
        findings=findings,
        audit=findings.compute_metrics(results),
        errors=[
            _build_error_images(results, sample, heatmap)
            for sample, heatmap in zip(results.find_most_confident_errors(), heatmaps, strict=True)
        ],
        label_issues=[
            _build_image(results, issue.image, f"{issue.suggested_label or '(none)'}?")
            for issue in findings.label_issues[:MAX_GALLERY_IMAGES]
        ],
        leaks=_build_pair_images(results, [pair for pair in pairs if pair.is_cross_split]),
        conflicts=_build_pair_images(results, [pair for pair in pairs if pair.has_label_conflict]),
    )


def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda fraction, digits=1: f"{fraction:.{digits}%}"
    environment.filters["value"] = format_number
    environment.filters["thousands"] = "{:,}".format
    return environment


def _compute_coverage(results: EvaluationResults) -> list[CoveragePoint]:
    if results.selection_split is None:
        return []
    predictions = results.held_out[results.selection_split].prediction_arrays
    return compute_coverage_curve(predictions.confidence, predictions.is_correct)


def _collect_figure_urls(
    results: EvaluationResults, primary_result: SplitResult, plot_paths: dict[str, Path]
) -> dict[str, str]:
    pngs = {}
    for name, path in plot_paths.items():
        with wrap_read_errors(path):
            pngs[name] = path.read_bytes()
    pngs |= get_task_presentation(results.task.name).render_report_figures(results, primary_result)
    return {name: _to_data_url(png) for name, png in pngs.items()}


def _build_image(
    results: EvaluationResults, sample: SampleRef, caption: str = "", heatmap: HeatmapGrid = None
) -> GalleryImage:
    split = results.split_data[sample.split]
    image = to_pil_image(np.array(split.images[sample.row]))
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    if heatmap:
        image = overlay_heatmap(image, np.array(heatmap))
    png = io.BytesIO()
    image.save(png, "PNG")
    label = results.task.postprocessor.format_target(split.labels[sample.row]) or "(none)"
    image_id = results.ids[sample.split][sample.row]
    return GalleryImage(_to_data_url(png.getvalue()), image_id, sample.split, label, caption)


def _build_error_images(
    results: EvaluationResults, sample: SampleRef, heatmap: HeatmapGrid
) -> tuple[GalleryImage, GalleryImage | None]:
    """Return the image with its prediction as the caption, and the image under its `heatmap`."""
    rows = slice(sample.row, sample.row + 1)
    [prediction] = results.out_of_sample[sample.split].iter_predictions(rows)
    image = _build_image(results, sample, results.task.postprocessor.format_caption(prediction))
    return image, _build_image(results, sample, heatmap=heatmap) if heatmap else None


def _build_pair_images(
    results: EvaluationResults, pairs: list[DuplicatePair]
) -> list[tuple[GalleryImage, GalleryImage, DuplicatePair]]:
    return [
        (_build_image(results, pair.image), _build_image(results, pair.other), pair)
        for pair in pairs[:MAX_DISPLAYED_PAIRS]
    ]


def _to_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
