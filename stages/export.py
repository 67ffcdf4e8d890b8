"""Export the model as one ONNX file, after checking its predictions on real images."""

from pathlib import Path

from steadfit.core import stage
from steadfit.core.params import Params
from steadfit.models.export import export_model
from steadfit.models.loading import load_trained_model


def main(params: Params) -> None:
    cpu_params = params.model_copy(update={"device": "cpu"})
    export_model(load_trained_model(Path("models/model.safetensors"), cpu_params), Path())


if __name__ == "__main__":
    stage.run_stage(main, __file__)
