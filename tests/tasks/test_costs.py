"""With miss_cost, predictions minimize the expected cost."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadfit.evaluation.compare.comparison import compare_run_groups
from steadfit.runtime.errors import SteadfitError
from steadfit.tasks import get_task_type
from tests.support.results import make_results, make_run_predictions

COSTS = st.lists(st.floats(0.1, 50), min_size=3, max_size=3)
ALL_TAG_MASKS = np.array(list(itertools.product([False, True], repeat=3)))


def make_task(task_name, costs):
    return get_task_type(task_name)(tuple("abc")).apply_costs(dict(zip("abc", costs, strict=True)))


@given(st.integers(0, 999), COSTS)
def test_predicted_class_minimizes_expected_cost(seed, costs):
    probabilities = np.random.default_rng(seed).dirichlet([1, 1, 1])
    expected_costs = [
        sum(probabilities[actual] * costs[actual] for actual in range(3) if actual != predicted)
        for predicted in range(3)
    ]
    prediction = make_task("class", costs).postprocessor.predict(probabilities)
    class_index = "abc".index(prediction.label)
    assert expected_costs[class_index] == pytest.approx(min(expected_costs))
    assert prediction.confidence == probabilities[class_index]


@given(st.integers(0, 999), COSTS)
def test_predicted_tags_minimize_expected_cost(seed, costs):
    probabilities = np.random.default_rng(seed).random(3)

    def compute_expected_cost(tag_mask):
        return np.where(tag_mask, 1 - probabilities, probabilities * costs).sum()

    prediction = make_task("tags", costs).postprocessor.predict(probabilities)
    predicted_mask = [tag in prediction.tags for tag in "abc"]
    min_cost = min(map(compute_expected_cost, ALL_TAG_MASKS))
    assert compute_expected_cost(predicted_mask) == pytest.approx(min_cost, abs=1e-3)


@pytest.mark.parametrize("task_name", ["class", "tags"])
def test_cost_and_constant_baseline_match_brute_force(task_name):
    rng, costs = np.random.default_rng(0), [20, 1, 3]
    task = make_task(task_name, costs)
    if task_name == "class":
        labels, constant_predictions = rng.choice(3, 300, p=[0.1, 0.8, 0.1]), range(3)

        def compute_cost(label, predicted):
            return costs[label] if label != predicted else 0
    else:
        labels, constant_predictions = rng.random((300, 3)) < 0.1, ALL_TAG_MASKS

        def compute_cost(label, predicted):
            return np.dot(label & ~predicted, costs) + (predicted & ~label).sum()

    logits = rng.normal(size=(300, 3))
    predictions = task.build_prediction_arrays(task.apply_activation(logits), labels)
    actual = task.compute_scores(predictions, np.arange(300)).costs
    expected_cost = np.mean(list(map(compute_cost, labels, predictions.predicted)))
    assert actual.cost == pytest.approx(expected_cost)
    constant_costs = [
        np.mean([compute_cost(label, predicted) for label in labels])
        for predicted in constant_predictions
    ]
    assert actual.constant_cost == pytest.approx(min(constant_costs))


def test_compare_ranks_by_cost_even_if_accuracy_is_lower(prepared_dataset):
    results = make_results(prepared_dataset, error_rates={"crossval": 0.3})
    baseline, cost_aware = make_run_predictions(results), make_run_predictions(results, {"0": 100})
    assert cost_aware.selection_metrics["accuracy"] < baseline.selection_metrics["accuracy"]
    comparison = compare_run_groups(("baseline", "cost_aware"), [baseline], [cost_aware], "auto")
    assert comparison.verdict.startswith("cost_aware is better")
    assert " in cost," in comparison.verdict
    expected_cost = cost_aware.selection_metrics["cost"]
    assert comparison.to_json_dict()["b"]["cost"] == pytest.approx(expected_cost, abs=1e-6)


@pytest.mark.parametrize(
    ("task_name", "message"), [("class", "names crack"), ("number", "does nothing")]
)
def test_cost_for_an_unknown_class_or_for_regression_is_rejected(task_name, message):
    with pytest.raises(SteadfitError, match=message):
        get_task_type(task_name)(tuple("abc")).apply_costs({"crack": 20})
