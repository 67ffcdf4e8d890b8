"""Dataset descriptors, and downloading their files from a local mock mirror."""

import gzip
import hashlib
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import pooch
import pytest
import yaml

from steadfit.core.schema import read_yaml, validate_record
from steadfit.data.sources.descriptor import (
    DatasetDescriptor,
    fetch_descriptor_files,
    get_cache_directory,
)
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import (
    REPOSITORY_ROOT,
    encode_idx,
    make_labeled_arrays,
    write_class_directories,
)

IMAGES, LABELS = make_labeled_arrays(30)
FILE_CONTENTS = {
    "train-images-idx3-ubyte.gz": encode_idx(IMAGES[..., 0]),
    "train-labels-idx1-ubyte.gz": encode_idx(LABELS),
}


class MirrorHandler(BaseHTTPRequestHandler):
    """Serves /BEHAVIOR/FILE, where BEHAVIOR selects the failure to simulate."""

    def do_GET(self):
        _, behavior, name = self.path.split("/")
        if behavior == "forbidden":
            self.send_error(403)
            return
        is_first_attempt = self.path not in self.server.requested_paths
        self.server.requested_paths.add(self.path)
        if behavior == "unresponsive-once" and is_first_attempt:
            time.sleep(1)
            return
        content = gzip.compress(b"something else") if behavior == "corrupt" else FILE_CONTENTS[name]
        offset = 0
        if behavior == "stalls" and "Range" in self.headers:
            offset = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(content) - offset))
        self.end_headers()
        if behavior == "stalls" or (behavior == "stalls-once" and is_first_attempt):
            self.wfile.write(content[offset : offset + 1500])
            time.sleep(1)
        else:
            self.wfile.write(content[:20] if behavior == "truncated" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def make_descriptor(monkeypatch):
    """Start a local server, and yield a factory of descriptors with one mirror per behavior."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler)
    server.requested_paths = set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    checksums = {
        name: f"sha256:{hashlib.sha256(gzip.decompress(content)).hexdigest()}"
        for name, content in FILE_CONTENTS.items()
    }
    yield lambda *behaviors, **fields: DatasetDescriptor(
        name="toy",
        mirrors=[f"http://127.0.0.1:{server.server_port}/{behavior}/" for behavior in behaviors],
        files=checksums,
        checksums_of="gunzipped",
        **fields,
    )
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("behavior", ["forbidden", "truncated", "corrupt"])
def test_download_falls_back_to_next_mirror_and_is_cached(make_descriptor, behavior):
    paths = fetch_descriptor_files(make_descriptor(behavior, "ok"))
    assert [path.read_bytes() for path in paths] == list(FILE_CONTENTS.values())
    cached_paths = fetch_descriptor_files(make_descriptor())
    assert [path.name for path in cached_paths] == list(FILE_CONTENTS)


@pytest.mark.parametrize("behavior", ["stalls", "stalls-once", "unresponsive-once"])
def test_download_resumes_after_timeout(make_descriptor, monkeypatch, behavior):
    """`stalls` times out every 1,500 bytes and supports Range. The other mirrors ignore Range."""
    monkeypatch.setattr(pooch.downloaders, "DEFAULT_TIMEOUT", 0.2)
    paths = fetch_descriptor_files(make_descriptor(behavior))
    assert [path.read_bytes() for path in paths] == list(FILE_CONTENTS.values())


def test_error_lists_causes_and_fixes_when_all_mirrors_fail(make_descriptor):
    message = r"(?s)403.*Connection broken.*wrong checksum.*Possible fixes.*data.source"
    with pytest.raises(SteadfitError, match=message):
        fetch_descriptor_files(make_descriptor("forbidden", "truncated", "corrupt"))
    assert list((get_cache_directory() / "toy").iterdir()) == []


def test_corrupt_cached_file_is_downloaded_again(make_descriptor):
    path = fetch_descriptor_files(make_descriptor("ok"))[0]
    path.write_bytes(b"corrupt")
    assert fetch_descriptor_files(make_descriptor("ok"))[0].read_bytes() == FILE_CONTENTS[path.name]


def test_recompressed_system_files_are_used(make_descriptor, tmp_path):
    for name, content in FILE_CONTENTS.items():
        (tmp_path / name).write_bytes(gzip.compress(gzip.decompress(content), 1))
    descriptor = make_descriptor(debian={"package": "toy", "folder": str(tmp_path)})
    assert fetch_descriptor_files(descriptor) == [tmp_path / name for name in FILE_CONTENTS]


def test_descriptor_sets_class_names_and_safe_augmentations(make_descriptor, tmp_path, prepare):
    descriptor = make_descriptor("ok", classes=["z", "y", "x"], safe_augmentations=["flip"])
    (tmp_path / "toy.yaml").write_text(yaml.safe_dump(descriptor.model_dump(mode="json")))
    dataset = prepare(tmp_path / "toy.yaml")
    assert (dataset.classes, dataset.label_by_id["train/1"]) == (("z", "y", "x"), "y")
    assert dataset.result.dataset.safe_augmentations == ("flip",)


def test_labels_equal_to_descriptor_classes_are_not_remapped(tmp_path, prepare):
    cache_directory = get_cache_directory() / "toy"
    cache_directory.mkdir(parents=True)
    image_directory = write_class_directories(tmp_path / "d", "123")
    archive = Path(shutil.make_archive(cache_directory / "toy", "zip", image_directory))
    checksums = {archive.name: f"sha256:{hashlib.sha256(archive.read_bytes()).hexdigest()}"}
    descriptor = {"name": "toy", "mirrors": [], "files": checksums, "classes": [1, 2, 3]}
    (tmp_path / "toy.yaml").write_text(yaml.safe_dump(descriptor))
    label_by_id = prepare(tmp_path / "toy.yaml").label_by_id
    assert all(image_id[0] == label for image_id, label in label_by_id.items())


@pytest.mark.parametrize(
    ("name", "torchvision_name"),
    [
        ("mnist", "MNIST"),
        ("fashion-mnist", "FashionMNIST"),
        ("cifar-10", "CIFAR10"),
        ("cifar-100", "CIFAR100"),
    ],
)
def test_builtin_descriptors_match_torchvision(name, torchvision_name):
    import torchvision

    path = REPOSITORY_ROOT / f"data/{name}.yaml"
    descriptor = validate_record(DatasetDescriptor, read_yaml(path), name)
    reference = getattr(torchvision.datasets, torchvision_name)
    expected_digests = dict(
        getattr(reference, "resources", None) or [(reference.filename, reference.tgz_md5)]
    )
    assert descriptor.files.keys() == expected_digests.keys()
    if descriptor.checksums_of == "files":
        assert descriptor.files == {file: f"md5:{md5}" for file, md5 in expected_digests.items()}
    else:
        assert list(descriptor.classes) == reference.classes


def test_descriptor_works_without_symlink_privilege(
    make_descriptor, tmp_path, prepare, monkeypatch
):
    descriptor = make_descriptor("ok")
    (tmp_path / "toy.yaml").write_text(yaml.safe_dump(descriptor.model_dump(mode="json")))
    monkeypatch.setattr(Path, "symlink_to", Mock(side_effect=OSError("privilege not held")))
    assert len(prepare(tmp_path / "toy.yaml").split_by_id) == 30
