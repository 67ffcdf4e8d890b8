"""Formatting a comparison for a terminal or as Markdown."""

import re
from typing import Any

from tabulate import tabulate

from steadfit.evaluation.compare.comparison import Comparison, RunGroup
from steadfit.evaluation.compare.statistics import IntervalEstimate
from steadfit.runtime.errors import pluralize
from steadfit.tasks import get_task_type
from steadfit.tasks.metric import Metric

_MAX_DISPLAYED_CLASSES = 8
_SIGNIFICANCE_LABELS = {True: "significant", False: "not significant", None: ""}

TableRows = list[list[Any]]  # the header comes first


def format_comparison(comparison: Comparison, markdown: bool) -> str:
    """Return the verdict, tables and notes of `comparison`, as plain text or as `markdown`."""

    def format_text(value: object) -> str:
        text = " ".join(str(value).split())
        return _escape_markdown(text) if markdown else text

    def format_table(rows: TableRows) -> str:
        header, *cells = [[format_text(cell) for cell in row] for row in rows]
        style = "github" if markdown else "simple"
        return str(tabulate(cells, header, style, disable_numparse=True))

    name_a, name_b = comparison.a.name, comparison.b.name
    verdict = f"**{format_text(comparison.verdict)}**" if markdown else comparison.verdict
    blocks = [verdict, format_table(_build_score_table(comparison))]
    if test := comparison.mcnemar:
        sentence = (
            f"{comparison.metric.significance_test}: p = {test.p_value:.2g}. {name_a} does better "
            f"on {pluralize(test.only_a_right, 'image')}, and {name_b} on {test.only_b_right:,}."
        )
        blocks.append(format_text(sentence))
    for title, diff in (("param", comparison.params), ("environment", comparison.environment)):
        if diff:
            rows = [[key, *values] for key, values in diff.items()]
            blocks.append(format_table([[title, name_a, name_b], *rows]))
    if comparison.moved:
        blocks.append(format_table(_build_class_table(comparison)))
    return "\n\n".join([*blocks, *map(format_text, comparison.notes)])


def _escape_markdown(text: str) -> str:
    """Replace markup with character references, so that no name becomes a link, tag or mention."""
    return re.sub(r"[\\`*_\[\]<>|&~#@$!]", lambda match: f"&#{ord(match[0])};", text)


def _build_score_table(comparison: Comparison) -> TableRows:
    a, b, metric = comparison.a, comparison.b, comparison.metric
    scope = f"{comparison.split}, {comparison.images:,} images"
    scores = metric.format_value(a.score), metric.format_value(b.score)
    rows = [
        [scope, a.name, b.name, "change, points" if metric.is_ratio else "change", "95% interval"],
        [metric.title, *scores, *_format_change(comparison.score, metric)],
    ]
    if comparison.balanced:
        means = metric.format_value(a.balanced or 0), metric.format_value(b.balanced or 0)
        change = _format_change(comparison.balanced, metric)
        rows.append([f"balanced {metric.title}", *means, *change])
    if a.runs + b.runs > 2:
        across_seeds = comparison.across_seeds
        change = _format_change(across_seeds, metric) if across_seeds else ["", ""]
        rows.append(["across seeds", _format_group(a, metric), _format_group(b, metric), *change])
    return rows


def _build_class_table(comparison: Comparison) -> TableRows:
    title = get_task_type(comparison.task).per_class_metric_name
    rows: TableRows = [[title, comparison.a.name, comparison.b.name, "change", "images", ""]]
    for change in comparison.moved[:_MAX_DISPLAYED_CLASSES]:
        scores = f"{change.score_a:.1%}", f"{change.score_b:.1%}"
        points = f"{(change.score_b - change.score_a) * 100:+.1f}"
        significance = _SIGNIFICANCE_LABELS[change.beyond_chance]
        rows.append([change.name, *scores, points, change.images, significance])
    return rows


def _format_group(group: RunGroup, metric: Metric) -> str:
    if group.spread is None:
        return "1 run"
    std = metric.format_difference(group.spread).removeprefix("+")
    return f"{metric.format_value(group.score)} ± {std} sd, {group.runs} runs"


def _format_change(estimate: IntervalEstimate, metric: Metric) -> list[str]:
    value, low, high = map(metric.format_difference, (estimate.value, estimate.low, estimate.high))
    return [value, f"{low} to {high}"]
