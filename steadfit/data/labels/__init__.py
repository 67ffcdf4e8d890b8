"""Label readers: one per task, to parse, validate, encode and stratify labels."""

from collections.abc import Mapping

from steadfit.core.params import DataParams
from steadfit.data.labels.base import LabelReader
from steadfit.data.labels.classification import ClassificationLabelReader
from steadfit.data.labels.multilabel import MultilabelLabelReader
from steadfit.data.labels.regression import RegressionLabelReader
from steadfit.data.manifest import Label
from steadfit.runtime.task_lookup import get_task_entry

__all__ = [
    "DEFAULT_TASK_NAME",
    "LABEL_READERS",
    "LabelReader",
    "detect_non_default_task",
    "get_label_reader_type",
    "resolve_task_name",
]

DEFAULT_TASK_NAME = "class"  # what `data.task: auto` resolves to
LABEL_READERS: dict[str, type[LabelReader]] = {
    "class": ClassificationLabelReader,
    "tags": MultilabelLabelReader,
    "number": RegressionLabelReader,
}


def get_label_reader_type(task_name: str) -> type[LabelReader]:
    """Return the reader for `task_name`, which may be `auto`."""
    return get_task_entry(LABEL_READERS, DEFAULT_TASK_NAME if task_name == "auto" else task_name)


def resolve_task_name(params: DataParams) -> str:
    """Return data.task, with `auto` resolved."""
    return get_label_reader_type(params.task).name


def detect_non_default_task(label_counts: Mapping[Label, int]) -> str | None:
    """Return the first task that suits labels with these image counts better than the default."""
    return next(
        (name for name, reader in LABEL_READERS.items() if reader.detect_labels(label_counts)), None
    )
