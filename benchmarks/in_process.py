"""Training from scratch without DVC or logging, for timing the loop and for tuning."""

import io
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import ROOT
from steadfit.core.params import DataParams, Params
from steadfit.core.processes import count_physical_cores
from steadfit.data.decoding import ImageDecoder
from steadfit.data.extraction import extract_dataset
from steadfit.data.sources import open_source
from steadfit.formats.dataset import DatasetInfo, Split
from steadfit.models.classifier import Classifier
from steadfit.models.normalization import resolve_normalization
from steadfit.models.selection import select_backbone
from steadfit.models.torch_inference import predict_logits
from steadfit.project.recipes import read_recipe
from steadfit.training import train as training


@dataclass(frozen=True)
class TrainingRun:
    """A model trained in this process."""

    model: Classifier
    step_count: int
    prepared_directory: Path
    seconds: float  # of the training loop, from setup to the last validation, with graph capture

    def compute_accuracy(self, split_name: str) -> float:
        split = Split.load(self.prepared_directory, split_name)
        logits = predict_logits(self.model, split.images).cpu()
        return (logits.argmax(1) == torch.tensor(split.labels)).float().mean().item()


def prepare_dataset(output_directory: Path, source: Path, **data_params: Any) -> Path:
    """Extract `source` into `output_directory`, and return that directory."""
    params = DataParams(source=source, **data_params)
    with open_source(params) as manifest:
        extract_dataset(manifest, params, output_directory, ImageDecoder(count_physical_cores()))
    return output_directory


def train_model(prepared_directory: Path, recipe: str = "default", **overrides: Any) -> TrainingRun:
    """Train from scratch with the params of `recipe` and `overrides`."""
    params = _build_params(recipe, overrides)
    dataset = DatasetInfo.load(prepared_directory)
    train, val = Split.load(prepared_directory, "train"), Split.load(prepared_directory, "val")
    backbone = select_backbone(params, dataset, len(train))
    normalization = resolve_normalization(params, backbone, train.images)
    plan = training.plan_training(params, dataset, backbone, normalization, train, val, {})
    model = training.build_model(plan)
    start_time = read_clock()
    with redirect_stdout(io.StringIO()):  # hides the model summary
        result = training.train_model(plan, model=model).result
    seconds = read_clock() - start_time
    return TrainingRun(model, result.selected_metrics.step, prepared_directory, seconds)


def _build_params(recipe: str, overrides: dict[str, Any]) -> Params:
    values = read_recipe(ROOT / "recipes", recipe) | {"pretrained": False, "export": []}
    if "max_steps" in overrides:  # it replaces the recipe's epochs
        values["epochs"] = "auto"
    augment = values["augment"] | overrides.get("augment", {})
    return Params(**(values | overrides | {"augment": augment}))


def read_clock() -> float:
    """Return `perf_counter`, after any queued CUDA work has finished."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
