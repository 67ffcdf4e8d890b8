"""The ranking in `steadfit runs`."""

from steadfit.project.runs import RunSummary, build_ranked_rows


def make_run(name, val_accuracy_by_step=(), params=None, **ranking_metrics):
    rows = [
        {"step": step, "val_accuracy": score, "val_loss": None}
        for step, score in val_accuracy_by_step
    ]
    return RunSummary(name, "", params or {}, rows, ranking_metrics=ranking_metrics)


def test_runs_are_ranked_by_the_saved_model():
    trainer_params = {"augment.flip": False}
    runs = [
        make_run("queued"),
        make_run("from scratch", [(5, 0.95), (10, 0.7)], trainer_params),
        make_run("reverted", [(0, 0.8), (5, 0.99), (10, 0.6)], trainer_params),
        make_run("tuned", [(0, 0.8), (10, 0.9)], trainer_params),
    ]
    assert [(row["run"], row["val_accuracy"]) for row in build_ranked_rows(runs, [])] == [
        ("tuned", 0.9),
        ("reverted", 0.8),
        ("from scratch", 0.7),
        ("queued", None),
    ]


def test_runs_are_ranked_by_cost_and_then_by_the_primary_metric():
    runs = [
        make_run("high val", [(0, 1.0)], crossval_accuracy=0.8),
        make_run("high crossval", [(0, 0.7)], crossval_accuracy=0.9),
        make_run("high cost", crossval_accuracy=0.7, crossval_cost=0.9),
        make_run("low cost", crossval_accuracy=0.6, crossval_cost=0.4),
    ]
    assert [row["run"] for row in build_ranked_rows(runs, [])] == [
        "low cost",
        "high cost",
        "high crossval",
        "high val",
    ]
