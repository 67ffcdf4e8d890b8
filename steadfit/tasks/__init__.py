"""Calibration and metrics for each task, in NumPy."""

from steadfit.runtime.task_lookup import get_task_entry
from steadfit.tasks.base import Task
from steadfit.tasks.classification import ClassificationTask
from steadfit.tasks.multilabel import MultilabelTask
from steadfit.tasks.regression import RegressionTask

__all__ = ["TASKS", "Task", "get_task_type"]
TASKS: dict[str, type[Task]] = {
    "class": ClassificationTask,
    "tags": MultilabelTask,
    "number": RegressionTask,
}


def get_task_type(task_name: str) -> type[Task]:
    return get_task_entry(TASKS, task_name)
