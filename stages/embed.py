"""Compute each image's features with a pretrained backbone, and find near duplicates by them."""

from pathlib import Path

from steadfit.core import stage
from steadfit.core.params import Params
from steadfit.training.embed import embed_dataset


def main(params: Params) -> None:
    embed_dataset(params, Path())


if __name__ == "__main__":
    stage.run_stage(main, __file__)
