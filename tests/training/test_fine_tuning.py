"""Fine-tuning a pretrained model on images, after the linear probe."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from steadfit.training.optim import build_parameter_groups
from tests.support.builders import (
    PRETRAINED_PARAMS,
    CheckpointAtStep,
    TrainingHarness,
    prepare_band_dataset,
)

pytestmark = pytest.mark.usefixtures("random_library_weights")

# With augmentation, even a frozen backbone runs in every step.
AUGMENTED_PARAMS = PRETRAINED_PARAMS | {"penalty": 1, "augment": {"rotation": 1}}


def remove_val_split(run):
    run.val = replace(run.val, images=run.val.images[:0], labels=run.val.labels[:0])
    return run


@pytest.mark.parametrize("finetune", ["head", "full"])
def test_finetune_mode_determines_which_weights_change(prepared_dataset, finetune):
    probe_run, run = (
        TrainingHarness(prepared_dataset, finetune=finetune, **AUGMENTED_PARAMS) for _ in range(2)
    )
    final_weights = remove_val_split(run).fit().get_weight_bytes()
    probe_weights = probe_run.fit_head().get_weight_bytes()
    changed_names = {name for name, _ in final_weights.items() - probe_weights.items()}
    head_names = {"head.weight", "head.bias"}
    if finetune == "head":
        assert changed_names == head_names
    else:
        assert changed_names > head_names | {"body.layer4.0.conv1.weight"}
    assert run.model.card.frozen_backbone == (finetune == "head")
    assert list(run.training_result.out_of_fold_logits) == ["head_crossval"]


def test_batch_norm_keeps_pretrained_statistics_on_large_dataset(tmp_path):
    run = TrainingHarness(prepare_band_dataset(tmp_path, 1400), penalty=1, **PRETRAINED_PARAMS)
    initial_buffers = {name: buffer.clone() for name, buffer in run.model.named_buffers()}
    assert run.config.finetune == "full"
    remove_val_split(run).fit()
    torch.testing.assert_close(dict(run.model.named_buffers()), initial_buffers)


@pytest.mark.parametrize("finetune", ["head", "full"])
def test_weights_are_reverted_if_val_score_gets_worse(prepared_dataset, finetune):
    params = AUGMENTED_PARAMS | {"finetune": finetune}
    probe_run = TrainingHarness(prepared_dataset, **params).fit_head()
    run = TrainingHarness(prepared_dataset, lr=1e4 if finetune == "head" else 5, **params).fit()
    assert run.curves[-1].val_score < run.curves[0].val_score
    assert run.model.card.training_reverted and run.model.card.frozen_backbone
    assert run.get_weight_bytes() == probe_run.get_weight_bytes()
    assert list(run.training_result.out_of_fold_logits) == ["crossval"]


def test_pretrained_layer_lr_is_proportional_to_weight_magnitude(prepared_dataset):
    def get_convolution_lrs(run):
        groups = build_parameter_groups(run.config, run.model)
        return [group.lr for group in groups if group.parameters[0].ndim == 4]

    run = TrainingHarness(prepared_dataset, finetune="full", **PRETRAINED_PARAMS)
    initial_lrs = get_convolution_lrs(run)
    for parameter in run.model.body.parameters():
        parameter.detach().div_(10)
    assert get_convolution_lrs(run) == pytest.approx(np.divide(initial_lrs, 10))
    fixed_lr_run = TrainingHarness(prepared_dataset, backbone_lr=0.02, **PRETRAINED_PARAMS)
    assert set(get_convolution_lrs(fixed_lr_run)) == {0.02}


def test_transformer_has_much_lower_relative_lr_than_resnet(prepared_dataset):
    def compute_relative_lr(model_name):
        run = TrainingHarness(
            prepared_dataset, finetune="full", **PRETRAINED_PARAMS | {"model": model_name}
        )
        groups = build_parameter_groups(run.config, run.model)
        group = next(group for group in groups if group.parameters[0].ndim > 1)
        return group.lr / group.parameters[0].detach().square().mean().sqrt()

    assert compute_relative_lr("timm/test_resnet") > 20 * compute_relative_lr("timm/test_vit")


def test_resumed_fine_tuning_is_bit_identical(prepared_dataset, tmp_path):
    params = PRETRAINED_PARAMS | {"finetune": "full", "penalty": 1}
    callback = CheckpointAtStep(2, tmp_path)
    full_run = TrainingHarness(prepared_dataset, **params).fit(callback)
    resumed_run = TrainingHarness(prepared_dataset, **params).fit(
        resume_state=callback.checkpoint.load()
    )
    assert resumed_run.curves == full_run.curves
    assert resumed_run.get_weight_bytes() == full_run.get_weight_bytes()
