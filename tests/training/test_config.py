"""Resolution of `auto` params, and rejection of params that have no effect."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadfit.core.device import Hardware, select_hardware
from steadfit.core.params import Params, TrainParams
from steadfit.formats.dataset import DatasetInfo
from steadfit.models.registry import BUILTIN_MODELS, DINOV2_SMALL, MOBILENET_V4_SMALL
from steadfit.models.selection import select_backbone
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.images.preprocessing import Preprocessing
from steadfit.training.config.schema import LinearProbeConfig, TrainerConfig
from tests.support.builders import (
    PRETRAINED_PARAMS,
    TrainingHarness,
    make_labeled_arrays,
    resolve_test_config,
)

CPU = Hardware("cpu", 2, 1, 1, True, 2**29)
PHOTO_DATASET = DatasetInfo("class", ("a", "b"), Preprocessing(224, 224, 3))


def resolve_config(image_count, edge_length=32, hardware=CPU, channels=3, **params):
    dataset = DatasetInfo("class", ("a", "b"), Preprocessing(edge_length, edge_length, channels))
    return resolve_test_config(Params(**params), dataset, image_count, hardware)


def test_config_records_every_training_param_with_no_auto():
    for model in ("auto", *BUILTIN_MODELS, "timm/resnet18", "custom.example:small_net"):
        config = resolve_config(2000, model=model, augment={"rotation": 5})
        recorded_keys = {key.partition(".")[0] for key in config.get_recorded_params()}
        assert recorded_keys | {"model_args", "loss_args"} == TrainParams.model_fields.keys()
        assert "auto" not in config.get_recorded_params().values()
    assert "auto" not in str(TrainerConfig.model_json_schema()["properties"])


@given(st.integers(4, 500), st.integers(2, 600), st.booleans(), st.integers(1, 2))
def test_batches_cover_epoch_with_at_least_two_images_per_rank(
    image_count, batch_size, drop_last, world_size
):
    hardware = replace(CPU, world_size=world_size)
    batch_size = max(batch_size, 2 * world_size)
    batch_sizes = resolve_config(
        image_count, hardware=hardware, batch_size=batch_size, drop_last=drop_last, model="mlp"
    ).batch_sizes
    assert min(batch_sizes) >= 2 * world_size and set(batch_sizes[:-1]) <= {batch_size}
    dropped_count = image_count % min(batch_size, image_count) if drop_last else 0
    assert sum(batch_sizes) == image_count - dropped_count


@pytest.mark.parametrize(
    ("image_count", "expected"),
    [(999, ("head", LinearProbeConfig, (128, 128))), (1000, ("full", TrainerConfig, (64, 64)))],
)
def test_named_backbone_is_frozen_below_1000_images(image_count, expected):
    config = resolve_config(image_count, model="timm/resnet18")
    assert (config.finetune, type(config), config.input_size) == expected


@pytest.mark.parametrize(
    ("image_count", "image_size", "expected_model", "expected_input_size"),
    [
        (100, (224, 168), "auto/normal", None),
        (100, (224, 149), "auto/normal", (224, 154)),
        (100, (100, 100), "auto/normal", (224, 224)),
        (100, (448, 300), "auto/normal", (448, 294)),
        (25_000, (224, 224), "auto/normal", None),
        (25_001, (224, 224), "auto/normal", (112, 112)),
        (50_000, (224, 224), "auto/normal", (112, 112)),
        (50_001, (128, 128), MOBILENET_V4_SMALL, (224, 224)),
        (3_000, (28, 28), "auto/normal", (224, 224)),
        (3_001, (28, 28), "auto/normal", (112, 112)),
        (10_000, (48, 48), "auto/normal", (112, 112)),
        (10_001, (48, 48), "convnet", None),
        (10_001, (49, 49), "auto/normal", (224, 224)),
        (100, (16, 400), "auto/normal", (42, 406)),
        (100, (16, 16), "auto/normal", (224, 224)),
        (100, (15, 15), "convnet", None),
        (100, (8, 8), "convnet", None),
        (100, (1, 500), "mlp", None),
    ],
)
def test_auto_model_depends_on_image_size_and_count(
    image_count, image_size, expected_model, expected_input_size
):
    dataset = DatasetInfo("class", ("a", "b"), Preprocessing(*image_size, 3))
    config = resolve_test_config(Params(), dataset, image_count, CPU)
    assert (config.model, config.input_size) == (expected_model, expected_input_size)
    is_pretrained = expected_model in ("auto/normal", MOBILENET_V4_SMALL)
    assert isinstance(config, LinearProbeConfig) == config.pretrained == is_pretrained


@pytest.mark.parametrize(
    ("channels", "params", "expected"),
    [
        (1, {}, (2, 3, "marked", "mirror")),
        (1, {"epochs": 5}, (2, 3, "marked", "mirror")),
        (1, {"epochs": 4}, (0, 0, "marked", "mirror")),
        (1, {"augment": {"shift": 1}}, (1, 0, "marked", "mirror")),
        (3, {}, (2, 0, "marked", "mirror")),
        (3, {"augment": {"flip": True}}, (2, 0, True, "mirror")),
        (3, {"augment": {"flip": False}}, (2, 0, False, "none")),
        (3, {"model": "mlp"}, (2, 0, False, "none")),
        (1, {"model": "mlp", "epochs": 9}, (0, 0, False, "none")),
    ],
)
def test_auto_augmentation_depends_on_model_channels_and_epochs(channels, params, expected):
    config = resolve_config(50_000, channels=channels, **params)
    augment = config.augment
    assert (augment.shift, augment.plain_epochs, augment.flip, config.tta) == expected


def test_auto_selects_convnet_for_pixel_table_or_pretrained_false(tmp_path, prepare):
    images, labels = make_labeled_arrays(60)
    rows = np.column_stack([labels, images.reshape(60, -1)])
    header = ",".join(["label", *(f"pixel{index}" for index in range(256))])
    np.savetxt(tmp_path / "t.csv", rows, "%d", ",", header=header, comments="")
    dataset = DatasetInfo.load(prepare(tmp_path / "t.csv").directory)
    assert resolve_test_config(Params(), dataset, 60, CPU).model == "convnet"
    assert resolve_config(60, 224, pretrained=False).model == "convnet"


def test_lr_trains_head_on_features_and_augmentation_trains_on_images():
    assert resolve_config(500).head_optimization is None
    assert resolve_config(500, seed=1, penalty=1).head_optimization is None
    lr_config = resolve_config(500, lr=0.001)
    assert (lr_config.head_optimization.epochs, lr_config.get_recorded_params()["lr"]) == (1, 0.001)
    rotation_config = resolve_config(500, augment={"rotation": 5})
    assert type(rotation_config) is TrainerConfig
    assert (rotation_config.epochs, rotation_config.finetune) == (1, "head")
    assert resolve_config(500, backbone_lr=1e-5).finetune == "full"


def test_only_linear_probe_without_fine_tuning_trains_on_generated_val():
    dataset = DatasetInfo("class", ("a", "b"), Preprocessing(32, 32, 3))
    config = resolve_test_config(Params(lr=0.001), dataset, 500, CPU, generated_val_count=50)
    assert config.trains_on_val and sum(config.head_optimization.batch_sizes) == 550
    assert not resolve_test_config(Params(), dataset, 500, CPU).trains_on_val
    config = resolve_test_config(Params(finetune="full"), dataset, 500, CPU, generated_val_count=50)
    assert not config.probe_config.trains_on_val


@pytest.mark.parametrize("finetune", ["head", "full"])
def test_backbone_and_training_config_have_same_tta(finetune):
    dataset = DatasetInfo("class", ("a", "b"), Preprocessing(32, 32, 3), ("flip",))
    params = Params(finetune=finetune)
    expected = "mirror" if finetune == "full" else "none"
    assert select_backbone(params, dataset, 500).architecture.tta == expected
    assert resolve_test_config(params, dataset, 500, CPU).tta == expected


def test_fine_tuning_config_records_penalty():
    """The run key hashes the recorded params, so a run never resumes under another penalty."""
    assert resolve_config(500, finetune="full", penalty=3).get_recorded_params()["penalty"] == 3


@pytest.mark.parametrize("unused_params", [{"compile": True}, {"precision": "bfloat16"}])
def test_linear_probe_rejects_trainer_params(unused_params):
    with pytest.raises(SteadfitError, match="does nothing, as the head is fitted"):
        resolve_config(500, **unused_params)


@pytest.mark.parametrize("params", [{}, {"threads": 3}, {"epochs": 2, "batch_size": 3}])
def test_linear_probe_config_is_independent_of_nproc(params, monkeypatch):
    monkeypatch.setattr("steadfit.core.device.count_physical_cores", lambda: 8)
    one_process = select_hardware(Params(device="cpu", nproc=1, **params))
    two_processes = select_hardware(Params(device="cpu", nproc=2, **params))
    expected = resolve_config(500, hardware=one_process, **params)
    assert resolve_config(500, hardware=two_processes, nproc=2, **params) == expected


def test_nproc_is_rejected_if_no_stage_uses_it():
    dataset = DatasetInfo("number", ("age",), Preprocessing(8, 8, 1))
    two_processes = replace(CPU, world_size=2, local_world_size=2)
    with pytest.raises(SteadfitError, match="nproc does nothing, as one process fits"):
        resolve_test_config(Params(model="linear", nproc=2), dataset, 500, two_processes)
    with pytest.raises(SteadfitError, match="torchrun sets the process count to 4"):
        resolve_config(500, hardware=replace(CPU, world_size=4, local_world_size=4), nproc=2)


@pytest.mark.parametrize(
    ("edge_length", "expected"), [(256, 128), (257, 127), (1024, 8), (4096, 2)]
)
def test_auto_batch_size_shrinks_for_large_images(edge_length, expected):
    assert resolve_config(50_000, edge_length, model="convnet").batch_size == expected


@pytest.mark.parametrize(
    ("image_count", "model", "batch_size", "epochs"),
    [
        (16_383, "convnet", 128, 10),
        (16_384, "convnet", 256, 19),
        (54_000, "convnet", 256, 6),
        (16_384, "cnn", 128, 12),
    ],
)
def test_auto_batch_size_and_epochs_depend_on_model(image_count, model, batch_size, epochs):
    config = resolve_config(image_count, channels=1, model=model)
    assert (config.batch_size, config.epochs) == (batch_size, epochs)


@pytest.mark.parametrize(
    ("hardware_overrides", "overrides", "expected"),
    [
        ({}, {}, 128),
        ({"thread_count": 8}, {}, 32),
        ({"thread_count": 1}, {}, None),
        ({"thread_count": 9}, {}, None),
        ({"world_size": 2}, {}, None),
        ({"device": "cuda"}, {}, None),
        ({}, {"dropout": 0.1}, None),
        ({}, {"compile": True}, None),
        ({}, {"model": "mlp"}, None),
        ({}, {"augment": {"custom": "custom.example:noise"}}, None),
    ],
)
def test_micro_batches_are_used_only_where_faster(hardware_overrides, overrides, expected):
    hardware = replace(CPU, **hardware_overrides)
    config = resolve_config(50_000, hardware=hardware, **{"model": "convnet"} | overrides)
    assert config.micro_batch_size == expected


def test_backbone_lr_is_rejected_for_frozen_backbone():
    with pytest.raises(SteadfitError, match="backbone_lr does nothing"):
        resolve_config(1000, model="timm/resnet18", finetune="head", backbone_lr=0.1)


@pytest.mark.usefixtures("random_library_weights")
@pytest.mark.parametrize(
    ("unused_params", "other_params"),
    [
        ({"widths": [3]}, {"model": "cnn"}),
        ({"activation": "gelu"}, {"model": "linear"}),
        ({"model_args": {"x": 1}}, {}),
        ({"dropout": 0.1}, {"model": "custom.example:small_net"}),
        ({"init": "xavier"}, PRETRAINED_PARAMS),
        ({"backbone_lr": 0.1}, {}),
        ({"finetune": "full"}, {}),
        ({"penalty": 0.1}, {}),
        ({"lr": 0.1}, {"optimizer": "adadelta"}),
        ({"epochs": 3}, {"max_steps": 5}),
        ({"momentum": 0.5}, {"optimizer": "adagrad"}),
        ({"warmup": 0.2}, {"scheduler": "constant"}),
        ({"step_size": 3}, {}),
        ({"gamma": 0.5}, {}),
        ({"gamma": 0.5}, {"scheduler": "step"}),
        ({"loss_args": {"x": 1}}, {}),
        ({"label_smoothing": 0.2}, {"loss": "custom.example:focal_loss"}),
        ({"shuffle": False}, {"sampling": "balanced"}),
        ({"augment": {"custom_args": {"x": 1}}}, {}),
        ({"augment": {"flip": "marked"}}, {"model": "custom.example:small_net"}),
        ({"augment": {"plain_epochs": 1}}, {}),
        ({"augment": {"plain_epochs": 2, "shift": 1}}, {}),
        ({"cuda_graph": True}, {}),
    ],
    ids=str,
)
def test_changed_param_with_no_effect_is_rejected(prepared_dataset, unused_params, other_params):
    with pytest.raises(SteadfitError, match=rf"{next(iter(unused_params))}\S* does nothing"):
        TrainingHarness(prepared_dataset, **unused_params, **other_params)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"finetune": "head"}, "needs a pretrained model"),
        ({"model": "custom.example:nothing"}, "has no attribute 'nothing'"),
        ({"model": "custom.example:small_net", "model_args": {"x": 1}}, "unexpected keyword"),
    ],
)
def test_invalid_model_params_are_rejected(prepared_dataset, overrides, message):
    with pytest.raises(SteadfitError, match=message):
        TrainingHarness(prepared_dataset, **overrides)


@pytest.mark.parametrize(("image_count", "input_size"), [(10_000, None), (10_001, (112, 112))])
def test_named_dinov2_is_frozen_float32_and_downscaled_above_10000_images(image_count, input_size):
    config = resolve_test_config(Params(model=DINOV2_SMALL), PHOTO_DATASET, image_count, CPU)
    assert config.input_size == input_size
    assert (config.finetune, config.precision) == ("head", "float32")


@pytest.mark.parametrize(
    ("overrides", "use_gpu", "is_int8"),
    [
        ({}, False, True),
        ({"lr": 0.001, "augment": {"flip": False}}, False, True),
        ({}, True, False),
        ({"precision": "int8"}, True, True),
        ({"precision": "float32"}, False, False),
        ({"portable": True}, False, False),
        ({"finetune": "full"}, False, False),
        ({"tta": "mirror"}, False, False),
        ({"augment": {"rotation": 5}}, False, False),
    ],
)
def test_int8_is_selected_for_frozen_unaugmented_backbone_on_cpu(overrides, use_gpu, is_int8):
    backbone = select_backbone(Params(**overrides), PHOTO_DATASET, 100, lambda: use_gpu)
    assert backbone.architecture.int8 == is_int8


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"effort": "high", "model": DINOV2_SMALL}, "effort"),
        ({"effort": "low", "pretrained": False}, "effort"),
        ({"precision": "int8", "model": DINOV2_SMALL}, "precision"),
        ({"precision": "int8", "finetune": "full"}, "precision"),
        ({"precision": "int8", "device": "cuda"}, "device"),
        ({"model_args": {"depth": 2}}, "model_args"),
        ({"input_size": 41}, "input_size"),
    ],
)
def test_backbone_selection_rejects_incompatible_params(overrides, key):
    with pytest.raises(SteadfitError, match=key):
        select_backbone(Params(**overrides), PHOTO_DATASET, 100)


def test_large_dataset_uses_only_global_taps():
    small_dataset_taps = select_backbone(Params(), PHOTO_DATASET, 10_000).architecture.taps
    large_dataset_taps = select_backbone(Params(), PHOTO_DATASET, 10_001).architecture.taps
    assert set(large_dataset_taps) < set(small_dataset_taps)
    assert all(tap.is_global for tap in large_dataset_taps)
