"""The training loop, with its data loading, optimizers, schedules and callbacks."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steadfit.core.distributed import ProcessGroup
from steadfit.runtime.errors import SteadfitError
from steadfit.training.dataloader import iterate_batches, sample_epoch
from steadfit.training.muon import Muon, orthogonalize
from steadfit.training.optim import TORCH_OPTIMIZERS, compute_lr_factor
from steadfit.training.results import Callback
from tests.support.builders import PRETRAINED_PARAMS, CheckpointAtStep, TrainingHarness

STOCHASTIC_PARAMS = {
    "dropout": 0.3,
    "augment": {
        "flip": True,
        "shift": 1,
        "rotation": 5,
        "shear": 5,
        "crop": 0.1,
        "jitter": 0.1,
        "erase": 0.3,
    },
}


class RecordingCallback(Callback):
    def __init__(self):
        self.step_losses = []
        self.curves = []

    def on_losses(self, first_step, losses):
        self.step_losses += enumerate(losses, first_step)

    def on_validation_end(self, metrics):
        self.curves.append(metrics)


@pytest.mark.parametrize(
    "overrides",
    [
        *({"model": name} for name in ("convnet", "cnn", "lenet", "mlp", "linear")),
        *({"optimizer": name} for name in TORCH_OPTIMIZERS),
        {"model": "widenet", "widths": [16, 16]},
        {"loss": "mse", "init": "xavier", "scheduler": "cosine"},
        {"sampling": "balanced", "drop_last": True, "scheduler": "step"},
        {"precision": "bfloat16", "model": "mlp", "widths": [16]},
        {"model": "custom.example:small_net", "model_args": {"filters": 4}},
        {"loss": "custom.example:focal_loss", "augment": {"custom": "custom.example:noise"}},
    ],
    ids=str,
)
def test_training_converges(prepared_dataset, overrides):
    curves = TrainingHarness(prepared_dataset, epochs=4, **overrides).fit().curves
    assert curves[-1].val_score > 0.9


def test_seed_determines_weights(prepared_dataset):
    weights, same_seed_weights, other_seed_weights = (
        TrainingHarness(prepared_dataset, seed=seed, **STOCHASTIC_PARAMS).fit().get_weight_bytes()
        for seed in (0, 0, 1)
    )
    assert weights == same_seed_weights != other_seed_weights


@pytest.mark.parametrize("worker_count", [0, 3])
def test_memory_mapped_training_is_bit_identical_to_in_memory(prepared_dataset, worker_count):
    mapped_run = TrainingHarness(
        prepared_dataset, in_memory=False, num_workers=worker_count, **STOCHASTIC_PARAMS
    ).fit()
    in_memory_run = TrainingHarness(prepared_dataset, in_memory=True, **STOCHASTIC_PARAMS).fit()
    assert mapped_run.get_weight_bytes() == in_memory_run.get_weight_bytes()


@pytest.mark.parametrize(
    ("name", "create_optimizer"),
    [
        ("sgd", lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9)),
        ("adam", lambda parameters: torch.optim.Adam(parameters, 0.01)),
        ("adamax", lambda parameters: torch.optim.Adamax(parameters, 0.01)),
        ("adagrad", lambda parameters: torch.optim.Adagrad(parameters, 0.01)),
        ("rmsprop", lambda parameters: torch.optim.RMSprop(parameters, 0.01)),
    ],
)
def test_training_matches_reference_pytorch_loop(prepared_dataset, name, create_optimizer):
    params = {
        "model": "linear",
        "optimizer": name,
        "scheduler": "constant",
        "shuffle": False,
        "label_smoothing": 0,
        "batch_size": 50,
        "max_steps": 4,
    }
    reference_model, train = (
        TrainingHarness(prepared_dataset, **params).model,
        prepared_dataset.splits["train"],
    )
    optimizer = create_optimizer(reference_model.parameters())
    for rows in np.arange(200).reshape(4, 50):
        optimizer.zero_grad()
        logits = reference_model(torch.tensor(train.images[rows]))
        torch.nn.functional.cross_entropy(logits, torch.tensor(train.labels[rows])).backward()
        optimizer.step()
    state_dict = TrainingHarness(prepared_dataset, **params).fit().model.state_dict()
    torch.testing.assert_close(state_dict, reference_model.state_dict(), atol=1e-5, rtol=1e-4)


def test_lr_schedules_match_their_formulas(prepared_dataset):
    def compute_lr_factors(**overrides):
        config = TrainingHarness(prepared_dataset, model="linear", epochs=6, **overrides).config
        return np.array([compute_lr_factor(config, step) for step in range(config.total_steps)])

    step_factors = compute_lr_factors(scheduler="step", step_size=2, gamma=0.5)
    assert step_factors.reshape(6, -1).mean(1).tolist() == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert (compute_lr_factors(scheduler="constant") == 1).all()
    linear_factors = compute_lr_factors(warmup=0)
    step_count = len(linear_factors)
    np.testing.assert_allclose(linear_factors, np.linspace(1, 0, step_count), atol=0.01)
    cosine_factors = compute_lr_factors(scheduler="cosine", warmup=0)
    expected = (1 + np.cos(np.linspace(0, np.pi, step_count))) / 2
    np.testing.assert_allclose(cosine_factors, expected, atol=0.01)
    assert compute_lr_factors(warmup=0.5).argmax() in (step_count // 2 - 1, step_count // 2)


@pytest.mark.parametrize("shape", [(2, 16, 64), (2, 64, 16)])
def test_orthogonalize_brings_singular_values_near_one(shape):
    matrices = torch.randn(shape, generator=torch.manual_seed(0))
    singular_values = torch.linalg.svdvals(orthogonalize(matrices))
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25


def test_epoch_has_each_image_once_and_no_single_image_batch(prepared_dataset):
    image_count = len(prepared_dataset.splits["train"])
    for batch_size, drop_last, expected_count in (
        (50, False, image_count),
        (image_count - 1, False, image_count),
        (50, True, image_count // 50 * 50),
    ):
        run = TrainingHarness(
            prepared_dataset, epochs=1, batch_size=batch_size, drop_last=drop_last
        )
        batches = list(iterate_batches(run.config, run.train, 0, run.model, ProcessGroup()))
        images = torch.cat([batch.images for batch in batches])
        assert len(images) == len(images.unique(dim=0)) == expected_count
        assert min(len(batch.images) for batch in batches) > 1


def test_flips_alternate_and_balanced_sampling_equalizes_classes(prepared_dataset):
    labels = np.array([0] * 1900 + [1] * 100)
    config = TrainingHarness(prepared_dataset).config
    epochs = [sample_epoch(config, labels, epoch) for epoch in (0, 1)]
    flips = [random_values[order.argsort(), 0] for order, random_values in epochs]
    assert (flips[0] + flips[1] == 1).all()
    order, _ = sample_epoch(
        TrainingHarness(prepared_dataset, sampling="balanced").config, labels, 0
    )
    assert labels[order].mean() == pytest.approx(0.5, abs=0.05)


def test_only_marked_flips_distinguish_mirror_image_classes(tmp_path, prepare):
    labels = np.arange(400) % 2
    images = np.random.default_rng(0).integers(0, 100, (400, 16, 16), np.uint8)
    images[labels == 0, :, :3] += 60
    images[labels == 1, :, -3:] += 60
    np.savez(tmp_path / "mirrored.npz", x_train=images, y_train=labels)
    dataset = prepare(tmp_path / "mirrored.npz", val_fraction=0.3)
    marked_run = TrainingHarness(dataset, augment={"flip": "auto"}).fit()
    unmarked_run = TrainingHarness(dataset, augment={"flip": True}).fit()
    assert marked_run.config.augment.flip == "marked"
    assert marked_run.curves[-1].val_score > 0.97 and unmarked_run.curves[-1].val_score < 0.7


def test_plain_epochs_disable_all_but_flips_in_last_epochs(prepared_dataset):
    config = TrainingHarness(
        prepared_dataset, epochs=4, augment={"shift": 1, "plain_epochs": 2}
    ).config
    epoch_values = [sample_epoch(config, np.zeros(50, int), epoch)[1] for epoch in range(4)]
    is_distorted = [bool(np.ptp(values[:, 1:], axis=0).any()) for values in epoch_values]
    assert is_distorted == [True, True, False, False]
    assert set(epoch_values[-1][:, 0]) == {0, 1}


@given(st.integers(0, 50), st.integers(0, 200), st.integers(1, 9))
def test_shards_partition_rows_without_overlap_or_padding(start, row_count, world_size):
    rows, stop = list(range(300)), start + row_count
    shards = [ProcessGroup(rank, world_size).get_shard(start, stop) for rank in range(world_size)]
    assert [row for shard in shards for row in rows[shard]] == rows[start:stop]


def test_validation_runs_every_val_every_steps_and_at_max_steps(prepared_dataset):
    curves = (
        TrainingHarness(prepared_dataset, model="linear", max_steps=50, val_every=20).fit().curves
    )
    assert [metrics.step for metrics in curves] == [20, 40, 50]


def test_divergence_error_names_lr(prepared_dataset):
    with pytest.raises(SteadfitError, match=r"diverged.*Lower lr"):
        TrainingHarness(prepared_dataset, model="mlp", optimizer="sgd", lr=1e12).fit()


@pytest.mark.parametrize("optimizer", ["muon", *TORCH_OPTIMIZERS])
def test_resumed_run_is_bit_identical(prepared_dataset, tmp_path, optimizer):
    params = {"optimizer": optimizer, "max_steps": 12, "val_every": 4, **STOCHASTIC_PARAMS}
    callback, recorder = CheckpointAtStep(7, tmp_path), RecordingCallback()
    full_run = TrainingHarness(prepared_dataset, **params).fit(callback)
    resume_state = callback.checkpoint.load()
    resumed_run = TrainingHarness(prepared_dataset, **params).fit(
        recorder, resume_state=resume_state
    )
    assert [step for step, _ in recorder.step_losses] == [8, 9, 10, 11, 12]
    assert resumed_run.curves == full_run.curves
    assert resumed_run.get_weight_bytes() == full_run.get_weight_bytes()


def test_callbacks_receive_each_loss_and_validation_once(prepared_dataset):
    recorder = RecordingCallback()
    run = TrainingHarness(prepared_dataset, model="linear", max_steps=10, val_every=4).fit(recorder)
    steps, losses = zip(*recorder.step_losses, strict=True)
    assert (steps, recorder.curves) == (tuple(range(1, 11)), run.curves)
    assert run.curves[1].train_loss == pytest.approx(np.mean(losses[4:8]), abs=1e-6)


@pytest.mark.usefixtures("random_library_weights")
@pytest.mark.parametrize("params", [PRETRAINED_PARAMS, {"model": "linear", "max_steps": 3}])
def test_momentum_applies_to_adamw_if_no_layer_uses_muon(prepared_dataset, params):
    auto_curves, same_momentum_curves, other_momentum_curves = (
        TrainingHarness(prepared_dataset, momentum=momentum, **params).fit().curves
        for momentum in ("auto", 0.9, 0.5)
    )
    assert auto_curves == same_momentum_curves != other_momentum_curves


def test_muon_matches_published_algorithm():
    """The reference applies Nesterov momentum, then the quintic to the exact singular values."""
    rng = np.random.default_rng(0)
    expected, momentum_buffer = rng.normal(size=(8, 3, 2, 2)), 0
    parameter = torch.tensor(expected, dtype=torch.float32, requires_grad=True)
    group = {"params": [parameter], "lr": 0.1, "weight_decay": 0.2, "muon": True}
    optimizer = Muon([group], 0.8, torch.float32)
    for gradient in rng.normal(size=(4, 8, 3, 2, 2)):
        parameter.grad = torch.tensor(gradient, dtype=torch.float32)
        optimizer.step()
        momentum_buffer = 0.8 * momentum_buffer + gradient
        u, s, vh = np.linalg.svd((gradient + 0.8 * momentum_buffer).reshape(8, 12), False)
        s /= np.linalg.norm(s)
        for _ in range(3):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        update = (u * s @ vh).reshape(expected.shape)
        expected = expected * (1 - 0.1 * 0.2) - 0.1 * 0.2 * 12**0.5 * update
    np.testing.assert_allclose(parameter.detach(), expected, atol=1e-5)
