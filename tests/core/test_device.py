"""Device selection and device-specific limits, with GPUs and mps mocked."""

from types import SimpleNamespace

import pytest
import torch

import steadfit.core.cuda
import steadfit.core.device
from steadfit.core.device import select_hardware, should_embed_on_gpu
from steadfit.core.params import Params
from steadfit.models.backbones.builtin import Whitening
from steadfit.runtime.errors import SteadfitError
from steadfit.training.callbacks.tensorboard_model import summarize_parameters
from tests.support.builders import TrainingHarness
from tests.support.projects import linux_only


class FakeMpsTensor(torch.Tensor):
    """A tensor that cannot be converted to float64 until it is moved to the CPU."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.double:
            raise TypeError("mps has no float64")
        return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result


@pytest.mark.parametrize(
    ("capability", "expected_device"),
    [((6, 1), "cpu"), ((7, 0), "cpu"), ((7, 5), "cuda"), ((8, 9), "cuda"), ((13, 0), "cuda")],
)
def test_auto_device_skips_gpu_without_compatible_kernels(monkeypatch, capability, expected_device):
    return_values = {
        "is_available": True,
        "device_count": 1,
        "is_bf16_supported": False,
        "get_device_properties": SimpleNamespace(total_memory=2**33),
        "get_device_name": "Fake GPU",
        "get_device_capability": capability,
        "get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    assert select_hardware(Params()).device == expected_device
    if expected_device == "cpu":
        with pytest.raises(SteadfitError, match="no kernels for Fake GPU"):
            select_hardware(Params(device="cuda"))


@linux_only
@pytest.mark.parametrize(
    ("cuda_version", "smi_output", "expected_message"),
    [
        ("13.0", "RTX 3060, 535.183.01", "driver 580 or later, and RTX 3060 has 535. Update"),
        (None, "RTX 3060, 581.15", "without CUDA, so RTX 3060 is unused. Install a CUDA build"),
        ("13.0", "Failed to initialize NVML: Driver/library version mismatch", "Restart"),
        ("13.0", "RTX 3060, 581.15", "cannot initialize CUDA on RTX 3060"),
        ("13.0", "No devices were found", None),
    ],
)
def test_unusable_gpu_is_reported_with_cause_and_fix(
    monkeypatch, tmp_path, capsys, cuda_version, smi_output, expected_message
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi_output}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    assert select_hardware(Params()).device == "cpu"
    output = capsys.readouterr().out
    assert expected_message in output if expected_message else output == ""
    with pytest.raises(SteadfitError, match=expected_message or "finds no such device"):
        select_hardware(Params(device="cuda"))


def test_whitening_does_not_use_float64_on_device():
    inputs = torch.randn(50, 1, 9, 9, generator=torch.manual_seed(0))
    layer = Whitening(1)
    layer.fit(inputs.as_subclass(FakeMpsTensor))
    assert layer(inputs).std().item() == pytest.approx(1, abs=0.01)


def test_histograms_do_not_use_float64_on_device(prepared_dataset):
    run = TrainingHarness(prepared_dataset, model="linear").fit()
    for parameter in run.model.parameters():
        parameter.grad = parameter.grad.as_subclass(FakeMpsTensor)
    assert "gradients/head.weight" in [value.tag for value in summarize_parameters(run.model).value]


@pytest.mark.parametrize(
    ("device", "core_count", "image_count", "expects_gpu"),
    [
        ("auto", 2, 1000, False),
        ("auto", 2, 1001, True),
        ("auto", 8, 1001, False),
        ("cuda", 8, 9, True),
    ],
)
def test_auto_device_embeds_on_cpu_below_break_even_image_count(
    monkeypatch, capsys, device, core_count, image_count, expects_gpu
):
    monkeypatch.setattr(steadfit.core.device, "_has_gpu_driver", lambda: True)
    monkeypatch.setattr(steadfit.core.device, "count_physical_cores", lambda: core_count)
    monkeypatch.setattr(steadfit.core.cuda, "is_cuda_usable", lambda: True)
    assert should_embed_on_gpu(Params(device=device), image_count) == expects_gpu
    assert ("device=cuda" in capsys.readouterr().out) != expects_gpu
