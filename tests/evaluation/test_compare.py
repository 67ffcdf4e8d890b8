import numpy as np
import pytest

from steadfit.evaluation.compare import statistics
from steadfit.evaluation.compare.comparison import compare_run_groups
from steadfit.evaluation.compare.formatting import format_comparison
from steadfit.formats.outcomes import RunPredictions
from steadfit.runtime.errors import SteadfitError


def make_run(is_correct, first_key=0, classes=("a", "b"), groups=None, **params):
    keys = np.arange(first_key, first_key + len(is_correct))
    columns = {"key": keys, "label": keys % 2, "predicted": (keys + ~is_correct) % 2}
    return RunPredictions(
        classes, params, {}, {"val": columns | ({} if groups is None else {"group": groups})}
    )


@pytest.mark.parametrize("case", ["images", "groups", "seeds"])
def test_false_positive_rate_is_at_most_five_percent(case):
    generator, false_positives = np.random.default_rng(0), 0
    groups = np.arange(40).repeat(10) if case == "groups" else None

    def make_run_group():
        runs = []
        for seed in range(3 if case == "seeds" else 1):
            noise = {
                "images": 0,
                "groups": generator.normal(0, 0.15, 40).repeat(10),
                "seeds": generator.normal(0, 0.04),
            }
            runs.append(
                make_run(generator.random(400) < 0.8 + noise[case], groups=groups, seed=seed)
            )
        return runs

    for _ in range(2000):
        false_positives += compare_run_groups(
            ("A", "B"), make_run_group(), make_run_group(), "val"
        ).different
    assert false_positives / 2000 <= 0.055


def test_improvement_is_detected_with_its_param_and_class():
    rows = np.arange(400)
    worse = make_run((rows % 2 == 0) | (rows > 60), lr=0.1, seed=0)
    result = compare_run_groups(("A", "B"), [worse], [make_run(rows >= 0, lr=0.2, seed=0)], "val")
    assert result.verdict.startswith("B is better than A, by 7.50 points")
    assert result.params == {"lr": (0.1, 0.2)}
    assert [(m.name, m.beyond_chance) for m in result.moved] == [("b", True)]
    assert result.score.low < 0.075 < result.score.high
    assert "seed noise" in format_comparison(result, markdown=False)


def test_seed_groups_report_count_mean_and_std_without_repeats():
    def make_run_group(*error_counts):
        return [make_run(np.arange(200) >= n, seed=n) for n in error_counts]

    result = compare_run_groups(
        ("A", "B"), make_run_group(40, 42, 44, 44), make_run_group(2, 4, 6), "val"
    )
    assert (result.a.runs, result.a.score, result.a.spread) == pytest.approx((3, 0.79, 0.01))
    assert result.different and result.across_seeds.value == pytest.approx(0.19)


def test_different_datasets_are_compared_on_their_common_images():
    old, new = make_run(np.ones(100, bool)), make_run(np.arange(150) < 60, first_key=40)
    result = compare_run_groups(("A", "B"), [old], [new], "val")
    assert (result.images, result.score.value) == (60, 0)
    assert "the 60 images" in " ".join(result.notes)
    with pytest.raises(SteadfitError, match="share no val image"):
        compare_run_groups(("A", "B"), [old], [make_run(np.ones(9, bool), first_key=500)], "val")
    with pytest.raises(SteadfitError, match="no test split"):
        compare_run_groups(("A", "B"), [old], [new], "test")


def test_class_names_are_escaped_in_markdown():
    names = ("<img src=x>|[a](b)", "@someone")
    runs = [[make_run(np.arange(9) > n, classes=names)] for n in (0, 5)]
    text = format_comparison(compare_run_groups(("A", "B"), *runs, "val"), markdown=True)
    assert "img src=x" in text and not set("<>[]@") & set(text)


def test_duplicates_do_not_change_the_p_value():
    def repeat_four_times(is_correct):
        columns = {
            name: column.repeat(4) for name, column in make_run(is_correct).splits["val"].items()
        }
        return [RunPredictions(("a", "b"), {}, {}, {"val": columns})]

    a, b = np.arange(100) >= 10, np.arange(100) < 96
    once = compare_run_groups(("A", "B"), [make_run(a)], [make_run(b)], "val")
    repeated = compare_run_groups(("A", "B"), repeat_four_times(a), repeat_four_times(b), "val")
    assert not repeated.different
    assert repeated.mcnemar.p_value == pytest.approx(once.mcnemar.p_value)
    assert repeated.score.low == pytest.approx(once.score.low)


def make_task_run(task, labels, predicted, groups):
    columns = {"key": np.arange(len(labels)), "label": labels, "predicted": predicted}
    classes = ("value",) if task == "number" else ("a", "b", "c")
    return RunPredictions(classes, {}, {}, {"val": columns | {"group": groups}}, task)


@pytest.mark.parametrize("task", ["number", "tags"])
def test_false_positive_rate_holds_for_regression_and_multilabel(task, monkeypatch):
    monkeypatch.setattr(statistics, "PERMUTATION_COUNT", 300)
    generator, groups = np.random.default_rng(0), np.arange(25).repeat(3)
    labels = np.zeros(75) if task == "number" else generator.random((75, 3)) < 0.4

    def make_run_group():
        if task == "number":
            predicted = generator.standard_t(3, 25).repeat(3) + generator.normal(0, 0.3, 75)
        else:
            predicted = labels ^ (
                generator.random((75, 3)) < generator.random((25, 1)).repeat(3, 0) / 2
            )
        return [make_task_run(task, labels, predicted, groups)]

    false_positives = np.mean(
        [
            compare_run_groups(("A", "B"), make_run_group(), make_run_group(), "val").different
            for _ in range(1000)
        ]
    )
    assert 0.03 <= false_positives <= 0.062


def test_lower_mae_is_better():
    errors, rows = np.random.default_rng(0).normal(0, 50, 100), np.arange(100)
    a, b = (make_task_run("number", np.zeros(100), errors * size, rows) for size in (1, 0.5))
    result = compare_run_groups(("A", "B"), [a], [b], "val")
    assert result.verdict.startswith("B is better") and "in MAE" in format_comparison(result, False)
    assert result.to_json_dict()["mae"]["value"] == pytest.approx(-np.abs(errors).mean() / 2)
    with pytest.raises(SteadfitError, match="different tasks"):
        compare_run_groups(("A", "B"), [a], [make_run(rows > 3)], "val")
