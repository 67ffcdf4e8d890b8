"""Select the backbone, and the mean and standard deviation that normalize its input."""

from dataclasses import asdict
from pathlib import Path

from steadfit.core import stage
from steadfit.core.device import should_embed_on_gpu
from steadfit.core.io import write_json
from steadfit.core.params import Params
from steadfit.formats.dataset import DatasetInfo, Split
from steadfit.models.normalization import resolve_normalization, resolve_normalization_method
from steadfit.models.selection import describe_backbone, select_backbone
from steadfit.runtime.migrations import to_stored_record

PREPARED_DIRECTORY = Path("data/prepared")


def main(params: Params) -> None:
    dataset = DatasetInfo.load(PREPARED_DIRECTORY)
    train = Split.load(PREPARED_DIRECTORY, "train", verify_images=False)
    backbone = select_backbone(
        params, dataset, len(train), lambda: should_embed_on_gpu(params, len(train))
    )
    method = resolve_normalization_method(params, backbone)
    if method == "dataset":  # only this method reads the images, so only it verifies them
        train = Split.load(PREPARED_DIRECTORY, "train")
    normalization = resolve_normalization(params, backbone, train.images)

    write_json(Path("models/body.json"), to_stored_record(backbone))
    write_json(Path("metrics/normalize.json"), asdict(normalization))
    for line in describe_backbone(params, dataset, len(train), backbone):
        print(line)
    mean = " ".join(f"{value:.4f}" for value in normalization.mean)
    std = " ".join(f"{value:.4f}" for value in normalization.std)
    print(f"mean {mean}, std {std} (method: {method})")


if __name__ == "__main__":
    stage.run_stage(main, __file__)
