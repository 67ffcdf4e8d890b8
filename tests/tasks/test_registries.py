"""Task-specific behavior is looked up in registries, and never selected by comparing a name."""

import ast
import re
from dataclasses import replace
from typing import get_args

import pytest

from steadfit.core.params import DataParams
from steadfit.data.labels import LABEL_READERS, get_label_reader_type
from steadfit.evaluation.plots.task_plots import TASK_PRESENTATIONS, get_task_presentation
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.runtime.metadata import Architecture, ModelMetadata, Normalization
from steadfit.runtime.postprocess import POSTPROCESSORS, get_postprocessor_type
from steadfit.tasks import TASKS, get_task_type
from steadfit.training.losses import TASK_LOSSES, create_task_loss
from tests.support.builders import REPOSITORY_ROOT

REGISTRIES = {
    "steadfit/tasks/__init__.py": TASKS,
    "steadfit/data/labels/__init__.py": LABEL_READERS,
    "steadfit/evaluation/plots/task_plots.py": TASK_PRESENTATIONS,
    "steadfit/runtime/postprocess.py": POSTPROCESSORS,
    "steadfit/training/losses.py": TASK_LOSSES,
}
QUOTED_NAME = rf"""["'`](?:{"|".join(TASKS)})["'`]"""
# In JavaScript and Jinja: an equality, a `case`, a membership test, or a subscript by the task.
TEXT_COMPARISON_PATTERN = re.compile(
    rf"[=!]==?\s*{QUOTED_NAME}|{QUOTED_NAME}\s*[=!]=|\bcase\s+{QUOTED_NAME}"
    rf"|\bin\s*[(\[]\s*{QUOTED_NAME}|{QUOTED_NAME}\]\.includes|\[[\w.]*\btask(?:\.name)?\]"
)


def is_task_name(node):
    """Return whether `node` is a task's name, or a collection literal that contains one."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_task_name, node.elts))
    return isinstance(node, ast.Constant) and node.value in TASKS


def find_python_comparisons(source, allows_registry=False):
    """Return the line numbers at which `source` compares, matches or keys by a task's name."""
    line_numbers = []
    for node in ast.walk(ast.parse(source)):
        match node:
            # `class` is also the name of a FeatureTap's pooling.
            case ast.Compare(left=left) if not ast.unparse(left).endswith("pooling"):
                is_comparison = any(map(is_task_name, [left, *node.comparators]))
            case ast.MatchValue(value=value):
                is_comparison = is_task_name(value)
            case ast.Dict(keys=keys):
                is_comparison = sum(map(is_task_name, keys)) > 1 and not allows_registry
            case _:
                is_comparison = False
        if is_comparison:
            line_numbers.append(node.lineno)
    return line_numbers


def find_text_comparisons(source):
    """Return the line numbers at which JavaScript or a template compares a task's name."""
    lines = re.sub(r'typeof [\w.]+ [=!]== "number"', "", source).splitlines()
    return [number for number, line in enumerate(lines, 1) if TEXT_COMPARISON_PATTERN.search(line)]


def iter_sources(*suffixes):
    for directory in ("steadfit", "stages"):
        for path in (REPOSITORY_ROOT / directory).rglob("*"):
            name = path.relative_to(REPOSITORY_ROOT).as_posix()
            if path.suffix in suffixes:
                yield name, path.read_text(encoding="utf-8")


def create_loss(task_name):
    preprocessing, normalization = Preprocessing(8, 8, 1), Normalization((0,), (1,))
    metadata = ModelMetadata(Architecture("linear"), ("a", "b"), preprocessing, normalization)
    return create_task_loss(replace(metadata, task=task_name))


@pytest.mark.parametrize("path", REGISTRIES)
def test_registry_has_exactly_the_tasks_of_the_params_schema(path):
    schema_values = get_args(DataParams.model_fields["task"].annotation)
    assert set(REGISTRIES[path]) == set(schema_values) - {"auto"}


@pytest.mark.parametrize("task_name", TASKS)
def test_registry_entries_are_consistent(task_name):
    task = get_task_type(task_name)(("a", "b"))
    assert task.name == get_label_reader_type(task_name).name == task_name
    assert type(task.postprocessor) is get_postprocessor_type(task_name)
    template_name = get_task_presentation(task_name).report_template_name
    assert (REPOSITORY_ROOT / "steadfit/evaluation/report" / template_name).is_file()


@pytest.mark.parametrize(
    "look_up",
    [
        get_task_type,
        get_label_reader_type,
        get_task_presentation,
        get_postprocessor_type,
        create_loss,
    ],
)
def test_unknown_task_raises_error_with_its_name(look_up):
    with pytest.raises(SteadfitError, match=r"Unknown task 'future'.*class, tags.*upgrade"):
        look_up("future")


def test_no_module_compares_a_task_name():
    locations = [
        f"{path}:{line_number}"
        for path, source in iter_sources(".py")
        for line_number in find_python_comparisons(source, allows_registry=path in REGISTRIES)
    ]
    assert locations == []


def test_no_template_or_script_compares_a_task_name():
    locations = [
        f"{path}:{line_number}"
        for path, source in iter_sources(".html", ".js", ".md")
        for line_number in find_text_comparisons(source)
    ]
    assert locations == []


@pytest.mark.parametrize(
    ("find_comparisons", "source"),
    [
        (find_python_comparisons, 'reader.name != "tags"'),
        (find_python_comparisons, 'task in ("auto", "number")'),
        (find_python_comparisons, 'match task:\n case "class": pass'),
        (find_python_comparisons, '{"class": "classes", "tags": "tags"}'),
        (find_text_comparisons, 'if (state.task === "number") return;'),
        (find_text_comparisons, "{% if metadata.task in ('class', 'tags') %}"),
        (find_text_comparisons, "const noun = NOUNS[state.task];"),
    ],
)
def test_comparison_is_detected(find_comparisons, source):
    assert len(find_comparisons(source)) == 1
