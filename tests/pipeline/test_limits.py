"""Large inputs, full disks and killed processes."""

import shutil
import signal
import time

import numpy as np
import psutil
import pytest

from tests.support.builders import (
    encode_idx,
    make_smooth_images,
    save_image,
    write_class_directories,
)
from tests.support.projects import linux_only

pytestmark = linux_only
STAGES = ("extract", "normalize", "embed", "train", "evaluate", "audit", "report", "export")


def test_large_images_stay_under_two_gigabytes(project):
    for index, image in enumerate(make_smooth_images(10, 0)):
        save_image(project.root / f"data/large/{index % 2}/{index}.png", image.repeat(3, 2))
    project.set_params(
        data={"source": "data/large", "image_size": 2048}, batch_size="auto", epochs=1
    )
    peaks = {stage: project.measure_peak_memory_gb(stage) for stage in STAGES}
    assert max(peaks.values()) < 2, peaks


def test_thousands_of_classes_stay_under_two_gigabytes(project):
    images = np.random.default_rng(0).integers(0, 256, (25_000, 4, 4), np.uint8)
    np.savez(project.root / "data/many.npz", x=images, y=np.arange(25_000) % 5000)
    project.set_params(data={"source": "data/many.npz"}, model="linear", epochs="auto", max_steps=1)
    peaks = {stage: project.measure_peak_memory_gb(stage) for stage in STAGES[:-1]}
    assert max(peaks.values()) < 2, peaks


@pytest.fixture
def temp_directory(project, tmp_path):
    """The TMPDIR of a project whose source is an archive."""
    photos = write_class_directories(tmp_path / "photos", images_per_class=20, size=128)
    shutil.make_archive(project.root / "data/zipped", "zip", photos)
    project.set_params(data={"source": "data/zipped.zip"}, num_workers=2)
    (tmp_path / "temporary").mkdir()
    project.environment["TMPDIR"] = str(tmp_path / "temporary")
    return tmp_path / "temporary"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def start_slow_extract(project):
    """Start extract with workers that block forever. Return the process and the workers."""
    script = project.root / "stages/extract.py"
    stall = "import time, PIL.Image\nPIL.Image.Image.load = lambda _: time.sleep(999)\n"
    script.write_text(stall + script.read_text())
    process = project.start_process("python", "-m", "stages.extract")

    def find_workers():
        children = psutil.Process(process.pid).children()
        matches = [child for child in children if "stages.extract" in child.cmdline()]
        return matches if len(matches) == 2 else None

    return process, wait_until(find_workers)


def test_sigkill_of_extract_leaves_no_worker_or_temp_file(project, temp_directory):
    process, workers = start_slow_extract(project)
    assert any(temp_directory.rglob("*.png"))
    process.send_signal(signal.SIGKILL)
    try:
        output = process.communicate(timeout=30)[0]  # returns once no worker holds the pipe open
        assert "leaked semaphore" not in output
        wait_until(lambda: not any(temp_directory.iterdir()))
    finally:
        for worker in filter(psutil.Process.is_running, workers):
            worker.kill()


def test_killed_worker_is_reported(project, temp_directory):
    process, workers = start_slow_extract(project)
    workers[0].kill()
    output = process.communicate(timeout=60)[0]
    assert "was killed" in output and "Traceback" not in output
    assert process.returncode == 1 and not any(temp_directory.iterdir())


def test_full_temp_directory_is_named_in_the_error(project, temp_directory):
    output = project.run_command(
        "prlimit", "--fsize=9000", "python", "-m", "stages.extract", expect_failure=True
    )
    assert f"Cannot write to {temp_directory}" in output and "TMPDIR" in output


# Windows refuses to delete a file that a process has mapped.
WINDOWS_UNLINK_SCRIPT = """
import os, pathlib, runpy
def unlink(path, *, dir_fd=None, real=os.unlink):
    if os.path.basename(path) in pathlib.Path("/proc/self/maps").read_text():
        raise PermissionError(13, "The file is in use", path)
    real(path, dir_fd=dir_fd)
os.unlink = unlink
runpy.run_module("stages.extract", run_name="__main__")
"""


def test_mapped_temp_files_are_removed_after_exit(project, temp_directory):
    (directory := project.root / "data/idx").mkdir()
    (directory / "train-images-idx3-ubyte.gz").write_bytes(
        encode_idx(make_smooth_images(30, 0)[..., 0])
    )
    (directory / "train-labels-idx1-ubyte.gz").write_bytes(encode_idx(np.arange(30) % 2))
    project.set_params(data={"source": "data/idx"})
    project.run_command("python", "-c", WINDOWS_UNLINK_SCRIPT)
    wait_until(lambda: not any(temp_directory.iterdir()))
