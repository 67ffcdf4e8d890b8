"""The warnings that evaluate prints for an unreliable model."""

from dataclasses import replace

import numpy as np
import pytest

from steadfit.evaluation.warnings import collect_warnings
from steadfit.formats.features import NearDuplicate, merge_near_duplicate_groups
from steadfit.tasks import TASKS, get_task_type
from tests.support.results import make_results


def sample_logits(task, generator, image_count, signal):
    """Return random targets, and noisy logits that contain them with strength `signal`."""
    if task == "class":
        labels = generator.choice(3, image_count, p=[0.8, 0.15, 0.05])
        return labels, generator.normal(size=(image_count, 3)) + signal * np.eye(3)[labels]
    if task == "tags":
        labels = generator.random((image_count, 3)) < [0.6, 0.2, 0.05]
        return labels, generator.normal(size=(image_count, 3)) + signal * (2 * labels - 1)
    labels = generator.normal(size=image_count)
    return labels, (min(signal, 1) * labels + generator.normal(0, 0.3, image_count))[:, None]


@pytest.mark.parametrize("task", TASKS)
def test_only_a_model_with_signal_beats_the_baseline(task):
    task_instance, generator = get_task_type(task)(tuple("abc")), np.random.default_rng(0)

    def is_better_than_chance(signal):
        labels, logits = sample_logits(task, generator, 150, signal)
        predictions = task_instance.build_prediction_arrays(
            task_instance.apply_activation(logits), labels
        )
        return task_instance.compute_scores(predictions, np.arange(150)).is_better_than_baseline

    assert np.mean([is_better_than_chance(0) for _ in range(200)]) <= 0.04
    assert all(is_better_than_chance(2) for _ in range(20))


def test_chance_level_model_triggers_a_warning(prepared_dataset):
    at_chance, good = (
        make_results(prepared_dataset, error_rates={"crossval": error_rate})
        for error_rate in (0.67, 0.1)
    )
    assert "better than chance" in " ".join(collect_warnings(at_chance))
    assert "chance" not in " ".join(collect_warnings(good))


@pytest.mark.parametrize(
    ("pair_count", "grouped", "expects_warning"),
    [(60, False, True), (20, False, False), (60, True, False)],
)
def test_many_near_duplicates_trigger_the_group_warning(
    prepared_dataset, pair_count, grouped, expects_warning
):
    results = make_results(prepared_dataset)
    duplicates = [NearDuplicate(2 * n + 1, 2 * n, 1) for n in range(pair_count)]
    splits = merge_near_duplicate_groups(list(results.split_data.values()), duplicates)
    dataset = replace(results.dataset, grouped=grouped)
    results = replace(results, split_data={split.name: split for split in splits}, dataset=dataset)
    assert ("data.group" in " ".join(collect_warnings(results))) == expects_warning
