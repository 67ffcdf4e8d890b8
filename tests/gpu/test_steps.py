"""The trainer on a real GPU. tests/training/ runs the same code on a CPU."""

import pytest
import torch

from steadfit.training.optim import TORCH_OPTIMIZERS
from tests.support.builders import PRETRAINED_PARAMS, CheckpointAtStep, TrainingHarness

pytestmark = pytest.mark.usefixtures("random_library_weights")

ALL_AUGMENTATIONS = {
    "flip": True,
    "shift": 2,
    "rotation": 10,
    "shear": 5,
    "crop": 0.2,
    "jitter": 0.2,
    "erase": 0.3,
}
STOCHASTIC_PARAMS = {"batch_size": 50, "dropout": 0.3, "augment": ALL_AUGMENTATIONS}
FINE_TUNING_PARAMS = PRETRAINED_PARAMS | {"finetune": "full", "penalty": 1, "max_steps": 8}
CUDA_GRAPH_CASES = [
    *({"optimizer": name} for name in TORCH_OPTIMIZERS if name != "adagrad"),
    *({"model": name} for name in ("convnet", "widenet", "cnn", "mlp")),
    {"precision": "float32"},
    {"in_memory": False},
    {"loss": "mse", "sampling": "balanced"},
    FINE_TUNING_PARAMS,
    FINE_TUNING_PARAMS | {"model": "timm/test_vit"},
]


def create_gpu_harness(dataset, **overrides):
    return TrainingHarness(dataset, device="cuda", **STOCHASTIC_PARAMS | overrides)


@pytest.mark.parametrize("overrides", CUDA_GRAPH_CASES, ids=str)
def test_cuda_graph_is_bit_identical_to_eager_mode(prepared_dataset, overrides, capsys):
    graph_run = create_gpu_harness(prepared_dataset, **overrides).fit()
    assert graph_run.config.cuda_graph and "eager mode" not in capsys.readouterr().out
    eager_run = create_gpu_harness(prepared_dataset, cuda_graph=False, **overrides).fit()
    assert graph_run.curves == eager_run.curves
    assert graph_run.get_weight_bytes() == eager_run.get_weight_bytes()


@pytest.mark.parametrize(
    "overrides", [{}, {"optimizer": "adamw"}, {"optimizer": "adagrad"}, FINE_TUNING_PARAMS], ids=str
)
def test_resumed_run_is_bit_identical(prepared_dataset, tmp_path, overrides):
    callback = CheckpointAtStep(3, tmp_path)
    full_run = create_gpu_harness(prepared_dataset, **overrides).fit(callback)
    resume_state = callback.checkpoint.load()
    resumed_run = create_gpu_harness(prepared_dataset, **overrides).fit(resume_state=resume_state)
    assert resumed_run.curves == full_run.curves
    assert resumed_run.get_weight_bytes() == full_run.get_weight_bytes()


def test_float32_val_loss_matches_cpu(prepared_dataset):
    params = {"precision": "float32", "optimizer": "sgd", "augment": ALL_AUGMENTATIONS}
    gpu_run = TrainingHarness(prepared_dataset, device="cuda", **params).fit()
    cpu_run = TrainingHarness(prepared_dataset, device="cpu", **params).fit()
    assert gpu_run.curves[-1].val_loss == pytest.approx(cpu_run.curves[-1].val_loss, rel=0.01)


def test_step_that_synchronizes_falls_back_to_eager_mode(prepared_dataset, capsys):
    def synchronize_device(*_):
        torch.ones(1, device="cuda").item()

    run = create_gpu_harness(prepared_dataset)
    run.model.body.register_forward_hook(synchronize_device)
    run.fit()
    eager_run = create_gpu_harness(prepared_dataset, cuda_graph=False).fit()
    assert run.get_weight_bytes() == eager_run.get_weight_bytes()
    assert "running in eager mode" in capsys.readouterr().out


def test_compiled_training_converges_and_is_reproducible(prepared_dataset):
    first_run, second_run = (
        TrainingHarness(prepared_dataset, device="cuda", compile=True, epochs=6).fit()
        for _ in range(2)
    )
    assert first_run.curves[-1].val_score > 0.9
    assert first_run.get_weight_bytes() == second_run.get_weight_bytes()
