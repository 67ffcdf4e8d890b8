"""Experiments on a photo project's stored features, without running the backbone."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steadfit.core.device import select_cpu_hardware
from steadfit.core.io import read_record
from steadfit.core.params import DataParams, Params, load_params
from steadfit.data.splits import generate_splits
from steadfit.evaluation.results import EvaluationResults
from steadfit.formats.dataset import (
    SPLITS,
    DatasetInfo,
    Split,
    concatenate_rows,
    load_image_ids,
    select_rows,
)
from steadfit.formats.features import FeatureSet, load_features, load_splits
from steadfit.models.loading import FrozenModel
from steadfit.models.selection import BackboneSpec
from steadfit.tasks import get_task_type
from steadfit.training.config.resolve import resolve_training_config
from steadfit.training.config.schema import LinearProbeConfig, ResolutionContext
from steadfit.training.linear_probe.fit import fit_linear_probe


class ProbeRun(NamedTuple):
    """The evaluation of a probe that was fitted on a subset of the images."""

    results: EvaluationResults
    rows_by_split: dict[str, np.ndarray]  # indices into that subset


class PhotoProject:
    """A photo project after `dvc repro`. `head` is the most recently fitted head."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.name = root.name
        self.model = FrozenModel(root / "models/model.safetensors")
        self.head = self.model.head
        self.dataset = DatasetInfo.load(root / "data/prepared")
        self.splits = load_splits(root / "data/prepared", root / "models/features")
        self.split_features = [
            load_features(root / "models/features", split, self.model.metadata.backbone_key)
            for split in self.splits
        ]
        self.all_features = concatenate_rows(self.split_features)
        self.rng = np.random.default_rng(2027)

    def list_files(self, split_name: str) -> list[Path]:
        source = self.root / load_params(self.root / "params.yaml").data.source
        return [source / name for name in load_image_ids(self.root / "data/prepared", split_name)]

    def sample_images(
        self, count: int, candidates: FeatureSet | None = None
    ) -> tuple[FeatureSet, FeatureSet]:
        """Return `count` random `candidates`, and all candidates outside their groups."""
        candidates = candidates or self.all_features
        sample = select_rows(candidates, self.rng.choice(len(candidates), count, replace=False))
        return sample, select_rows(candidates, ~np.isin(candidates.group_ids, sample.group_ids))

    def fit_probe(
        self, images: FeatureSet, data_params: DataParams | None = None, hold_out_val: bool = False
    ) -> ProbeRun:
        """Split, fit and calibrate as the stages would on `images` alone, and update `head`.

        `hold_out_val` treats val as a split of the source, which the head is not fitted on.
        """
        strata = [[stratum] for stratum in images.strata.tolist()]
        group_ids = images.group_ids.tolist()
        split_names = np.array(
            generate_splits([None] * len(images), group_ids, strata, data_params or DataParams())
        )
        rows_by_split = {name: np.flatnonzero(split_names == name) for name in SPLITS}
        subsets = {name: select_rows(images, rows) for name, rows in rows_by_split.items()}
        splits = {name: _create_split_without_pixels(name, subsets[name]) for name in SPLITS}
        generated_splits = ("test",) if hold_out_val else ("val", "test")
        dataset = replace(self.dataset, generated_splits=generated_splits)

        backbone = read_record(BackboneSpec, self.root / "models/body.json")
        hardware = select_cpu_hardware(Params())
        context = ResolutionContext.from_splits(
            dataset, backbone, splits["train"], splits["val"], hardware
        )
        config = resolve_training_config(Params(), context)
        assert isinstance(config, LinearProbeConfig)
        probe = fit_linear_probe(config, self.model.metadata, subsets["train"], subsets["val"])
        self.head = probe.probe_fit.head

        logits = {name: self.compute_logits(subset) for name, subset in subsets.items()}
        logits |= probe.report_result().out_of_fold_logits
        nonempty_splits = {name: split for name, split in splits.items() if len(split)}
        image_ids = {name: list(map(str, rows_by_split[name])) for name in nonempty_splits}
        task = get_task_type(dataset.task)(dataset.classes)
        results = EvaluationResults(dataset, task, nonempty_splits, logits, image_ids)
        return ProbeRun(results.fit_calibration(), rows_by_split)

    def compute_logits(self, images: FeatureSet) -> np.ndarray:
        return self.head.compute_outputs(images.features)

    def compute_accuracy(self, images: FeatureSet) -> float:
        return float((self.compute_logits(images).argmax(1) == images.labels).mean())


def _create_split_without_pixels(name: str, images: FeatureSet) -> Split:
    return Split(images.labels, images.strata, images.keys, images.group_ids, name, np.empty(0), "")
