"""The peers for photos, each run as a separate process on the splits in steadfit's manifest.

`python -m benchmarks.photo_peers probe|ridge|fastai DIRECTORY MANIFEST` prints the test predictions
as JSON, by image id. MANIFEST has an extra column, `is_training`, which is True for the images that
steadfit was pipeline on.
"""

import json
import sys
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

INPUT_SIZE = 224
BATCH_SIZE = 8


def _extract_features(images: pd.DataFrame) -> np.ndarray:
    """Return frozen DINOv2-small's class token, patch mean and patch maximum, at 224×224."""
    import timm
    from PIL import Image
    from torchvision import transforms

    name = "vit_small_patch14_dinov2.lvd142m"
    backbone = timm.create_model(name, pretrained=True, img_size=INPUT_SIZE).eval()
    normalize = transforms.Normalize(
        backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"]
    )
    preprocess = transforms.Compose(
        [transforms.Resize((INPUT_SIZE, INPUT_SIZE)), transforms.ToTensor(), normalize]
    )
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    feature_batches = []
    for start in range(0, len(images), BATCH_SIZE):
        paths = images.path.iloc[start : start + BATCH_SIZE]
        batch = torch.stack([preprocess(Image.open(path).convert("RGB")) for path in paths])
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16):
            tokens = backbone.forward_features(batch).float()
        class_token, patches = tokens[:, 0], tokens[:, 1:]
        feature_batches.append(torch.cat([class_token, patches.mean(1), patches.amax(1)], 1))
    return torch.cat(feature_batches).numpy()


def _fit_and_predict(head: BaseEstimator, images: pd.DataFrame, labels: pd.Series) -> list[Any]:
    features = _extract_features(images)
    is_training = images.is_training.to_numpy()
    is_test = (images.split == "test").to_numpy()
    pipeline = make_pipeline(StandardScaler(), head).fit(features[is_training], labels[is_training])
    return pipeline.predict(features[is_test]).tolist()


def predict_with_probe(images: pd.DataFrame) -> list[str]:
    head = LogisticRegression(C=0.05, class_weight="balanced", max_iter=2000)
    return _fit_and_predict(head, images, images.label)


def predict_with_ridge(images: pd.DataFrame) -> list[float]:
    """Fit ridge regression, with its penalty selected by leave-one-out cross-validation."""
    return _fit_and_predict(RidgeCV(np.logspace(0, 5, 21)), images, images.label.astype(float))


def predict_with_fastai(images: pd.DataFrame) -> list[str]:
    """Fine-tune ResNet-18 as in fastai's tutorial, with val held out for validation."""
    from fastai.vision.all import ImageDataLoaders, Resize, set_seed, vision_learner

    set_seed(0)
    train_and_val = images[images.split != "test"].assign(valid=lambda rows: rows.split == "val")
    loaders = ImageDataLoaders.from_df(
        train_and_val,
        "/",
        fn_col="path",
        label_col="label",
        valid_col="valid",
        item_tfms=Resize(INPUT_SIZE),
    )
    learner = vision_learner(loaders, "resnet18.a1_in1k")
    with learner.no_bar():
        learner.fine_tune(4)
        test = loaders.test_dl(images[images.split == "test"])
        probabilities, _ = learner.get_preds(dl=test)
    return [loaders.vocab[index] for index in probabilities.argmax(1)]


def main(name: str, directory: str, manifest: str) -> None:
    images = pd.read_csv(manifest, dtype=str, keep_default_na=False).astype(object)
    images["is_training"] = images["is_training"] == "True"
    images["path"] = f"{directory}/" + images["id"]
    peers = {
        "probe": predict_with_probe,
        "ridge": predict_with_ridge,
        "fastai": predict_with_fastai,
    }
    predictions = zip(images.id[images.split == "test"], peers[name](images), strict=True)
    print("\n" + json.dumps(dict(predictions)))


if __name__ == "__main__":
    main(*sys.argv[1:])
