"""Training and resuming on the regression and multilabel tasks."""

import numpy as np
import pytest

from steadfit.models.torch_inference import predict_logits
from steadfit.tasks import get_task_type
from steadfit.training.results import Callback
from tests.support.builders import (
    PRETRAINED_PARAMS,
    PreparedDataset,
    TrainingHarness,
    make_labeled_arrays,
)


@pytest.fixture(scope="module", params=["number", "tags"])
def task_dataset(request, tmp_path_factory):
    images, labels = make_labeled_arrays(300)
    targets = {"number": labels * 50.5 - 7, "tags": np.array([[0, 0], [1, 0], [1, 1]])[labels]}
    directory = tmp_path_factory.mktemp("task")
    np.savez(directory / "d.npz", x=images, y=targets[request.param])
    return PreparedDataset(
        directory / "d.npz", directory / "prepared", task=request.param, test_fraction=0.1
    )


@pytest.mark.usefixtures("random_library_weights")
@pytest.mark.parametrize(
    "overrides",
    [
        {"epochs": 5},
        {"epochs": 5, "model": "custom.example:small_net"},
        PRETRAINED_PARAMS | {"finetune": "full", "input_size": 96},
    ],
)
def test_builtin_custom_and_pretrained_models_converge(task_dataset, overrides):
    run = TrainingHarness(task_dataset, **overrides).fit()
    task = get_task_type(task_dataset.result.dataset.task)(task_dataset.classes)
    logits = predict_logits(run.model, run.val.images).numpy()
    predictions = task.build_prediction_arrays(task.apply_activation(logits), run.val.labels)
    assert task.compute_scores(predictions, run.val.group_ids).can_detect_label_issues


@pytest.mark.parametrize("micro_batch_params", [{"portable": True}, {"threads": 2}])
def test_resumed_run_with_micro_batches_is_bit_identical(task_dataset, micro_batch_params):
    class StateRecorder(Callback):
        def on_step_end(self, state):
            if state["done"] == 3:
                self.state = {name: tensor.clone() for name, tensor in state.items()}

    params = {"max_steps": 6, "batch_size": 64} | micro_batch_params
    full_run = TrainingHarness(task_dataset, **params).fit(recorder := StateRecorder())
    resumed_run = TrainingHarness(task_dataset, **params).fit(resume_state=recorder.state)
    assert resumed_run.curves == full_run.curves
    assert resumed_run.get_weight_bytes() == full_run.get_weight_bytes()
