"""The peer for `serve`: a plain FastAPI handler around `load_model`, as a user might write it."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import uvicorn
from fastapi import Body, FastAPI, HTTPException

import steadfit


def main(model_directory: Path, port: int, style: str) -> None:
    model = steadfit.load_model(model_directory / "model.safetensors")
    temperature = json.loads((model_directory / "calibration.json").read_text())["temperature"]
    app = FastAPI()

    def predict_sync(content: Annotated[bytes, Body()]) -> dict[str, Any]:
        try:
            pixels = model.card.preprocessing.load(content)
        except OSError as error:
            raise HTTPException(422, str(error)) from error
        with torch.inference_mode():
            probabilities = (model(torch.tensor(pixels[None]))[0] / temperature).softmax(0)
        class_index = int(probabilities.argmax())
        return {
            "predicted": model.card.classes[class_index],
            "confidence": float(probabilities[class_index]),
        }

    async def predict_async(content: Annotated[bytes, Body()]) -> dict[str, Any]:
        return predict_sync(content)

    app.post("/predict")({"def": predict_sync, "async def": predict_async}[style])
    uvicorn.run(app, port=port, log_level="warning")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
