"""Predictor with streams, file objects and process pools."""

import io
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from steadfit import Predictor, SteadfitError
from steadfit.runtime import concurrency
from tests.support.builders import REPOSITORY_ROOT
from tests.support.projects import linux_only

MODEL_DIRECTORY = REPOSITORY_ROOT / "tests/formats/version-2"
FRAMES = np.random.default_rng(0).integers(0, 256, (70, 8, 8, 3), np.uint8)


@pytest.fixture(scope="module")
def predictor():
    return Predictor(MODEL_DIRECTORY / "frozen.onnx")


def encode_bmp(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def write_file(file, frame):
    file.seek(0)
    file.write(encode_bmp(frame))


REUSED_BUFFERS = {
    "array": (lambda: FRAMES[0].copy(), np.copyto),
    "tensor": (lambda: torch.tensor(FRAMES[0]), lambda out, frame: out.copy_(torch.tensor(frame))),
    "pillow": (lambda: Image.new("RGB", (8, 8)), lambda out, frame: out.frombytes(frame.tobytes())),
    "bytearray": (bytearray, lambda out, frame: out.__init__(encode_bmp(frame))),
    "file": (io.BytesIO, write_file),
}


@pytest.mark.parametrize("buffer_type", REUSED_BUFFERS)
def test_predict_many_supports_a_reused_buffer(predictor, buffer_type):
    create_buffer, fill_buffer = REUSED_BUFFERS[buffer_type]

    def read_frames():
        buffer = create_buffer()
        for frame in FRAMES:
            fill_buffer(buffer, frame)
            yield buffer

    expected = [predictor.predict(frame).outputs for frame in FRAMES]
    assert np.ptp(expected, axis=0).max() > 1e-4
    actual = [prediction.outputs for prediction in predictor.predict_many(read_frames())]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    "image",
    [
        FRAMES[0],
        FRAMES[0, ..., 0],
        torch.tensor(FRAMES[0]),
        Image.fromarray(FRAMES[0]),
        encode_bmp(FRAMES[0]),
        io.BytesIO(encode_bmp(FRAMES[0])),
        "photo.jpg",
        MODEL_DIRECTORY / "large.jpg",
    ],
    ids=lambda image: type(image).__name__,
)
def test_predict_many_rejects_one_image(predictor, image):
    with pytest.raises(SteadfitError, match="Call predict for one image"):
        predictor.predict_many(image)


@pytest.mark.parametrize("batch", [FRAMES[:5], FRAMES[:5, ..., 0], np.array(["a.jpg"] * 5)])
def test_predict_many_accepts_an_array_of_images_or_paths(predictor, batch):
    assert len(list(predictor.predict_many(batch))) == 5


def test_file_object_is_read_as_pillow_reads_it(predictor):
    class UnseekableStream:
        def read(self):
            return encode_bmp(FRAMES[0])

    write_file(file_at_end := io.BytesIO(), FRAMES[0])
    expected = predictor.predict(FRAMES[0]).confidence
    assert predictor.predict(file_at_end).confidence == expected
    assert predictor.predict(UnseekableStream()).confidence == expected


def test_predictor_works_in_a_process_pool(predictor):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        actual = [prediction.confidence for prediction in pool.map(predictor.predict, FRAMES[:3])]
    assert actual == [predictor.predict(frame).confidence for frame in FRAMES[:3]]


def test_unpickled_predictor_rejects_a_replaced_model_file(tmp_path):
    model_path = shutil.copy(MODEL_DIRECTORY / "frozen.onnx", tmp_path / "model.onnx")
    state = pickle.dumps(Predictor(model_path))
    shutil.copy(MODEL_DIRECTORY / "tags.onnx", model_path)
    with pytest.raises(SteadfitError, match="has changed"):
        pickle.loads(state).predict(FRAMES[0])


@linux_only
@pytest.mark.parametrize(("cpu_max", "expected"), [("max 100000", 8), ("150000 100000", 2)])
def test_core_count_follows_affinity_and_container_quota(tmp_path, monkeypatch, cpu_max, expected):
    (tmp_path / "cpu.max").write_text(cpu_max)
    monkeypatch.setattr(concurrency, "_CGROUP_CPU_LIMIT_PATH", tmp_path / "cpu.max")
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    assert concurrency.count_usable_cores() == expected
