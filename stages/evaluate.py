"""Run the model once over every split, calibrate it, and score it."""

from pathlib import Path

from steadfit.core import stage
from steadfit.core.params import Params
from steadfit.evaluation.evaluate import evaluate_model
from steadfit.models.loading import load_trained_model


def main(params: Params) -> None:
    evaluate_model(load_trained_model(Path("models/model.safetensors"), params), params, Path())


if __name__ == "__main__":
    stage.run_stage(main, __file__)
