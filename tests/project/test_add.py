"""`steadfit add` loses no image, and reports every path that it skips."""

import os
import shutil
import signal
import sys
import time

import pytest

from steadfit.core.params import load_params
from steadfit.project.add import add_dataset
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import make_band_image, save_image, write_class_directories
from tests.support.projects import linux_only

KILL_DURING_COPY_SCRIPT = """
import os, shutil, signal, sys
from steadfit.cli import main

shutil.copyfile = shutil.copyfileobj = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in files}


@pytest.fixture
def photos(project, tmp_path):
    """A directory outside the project with the same files as its data/photos."""
    return shutil.copytree(project.root / "data/photos", tmp_path / "photos")


def test_add_commits_only_the_dvc_file_and_mirrors_changes(project, tmp_path):
    name = "my pets [2]" if sys.platform == "win32" else "pets [2] at 10:30"
    pets = write_class_directories(tmp_path / name)
    (project.root / "notes.md").write_text("user content")
    project.run_command("git", "add", "notes.md")
    add_dataset(project.root, pets, None)
    assert project.run_command("git", "show", "--name-only", "--format=") == f"data/{name}.dvc\n"
    assert project.run_command("git", "diff", "--cached", "--name-only") == "notes.md\n"
    assert load_params(project.root / "params.yaml").data.source.name == name

    # More than half of the files are renamed, which does not count as removing them.
    (pets / "dog").rename(pets / "wolf")
    (pets / "cat/0-1.png").rename(pets / "cat/0-1b.png")
    save_image(pets / "cat/0-0.png", make_band_image(0, 50))
    assert "12 new or changed, 11 removed" in add_dataset(project.root, pets, None)
    assert read_tree(project.root / "data" / name) == read_tree(pets)
    head = project.run_command("git", "rev-parse", "HEAD")
    add_dataset(project.root, pets, None)
    assert project.run_command("git", "rev-parse", "HEAD") == head


def test_add_accepts_an_archive_and_requires_replace_for_another(project, tmp_path):
    archive = shutil.make_archive(
        tmp_path / "pets", "zip", write_class_directories(tmp_path / "pets")
    )
    project.run_command("steadfit", "add", archive)
    assert "total" in project.run_stage("extract")
    assert "data/pets.zip.dvc" in project.run_command("git", "ls-files")
    shutil.make_archive(
        tmp_path / "pets", "zip", write_class_directories(tmp_path / "others", first_seed=10)
    )
    assert "would replace the whole dataset" in project.run_command(
        "steadfit", "add", archive, expect_failure=True
    )


@pytest.mark.parametrize("case", ["only in the copy", "only in an experiment", "corrupt cache"])
def test_add_never_deletes_an_unrecoverable_file(project, photos, case):
    image_path = project.root / "data/photos/a/0-0.png"
    if case == "corrupt cache":
        (photos / "a/0-0.png").unlink()
        for entry in project.root.glob(".dvc/cache/files/md5/*/*"):
            if entry.read_bytes() == image_path.read_bytes():
                entry.chmod(0o644)
                entry.write_bytes(b"corrupt")
    else:
        image_path = save_image(image_path.with_name("only.png"), make_band_image(0, 99))
    if case == "only in an experiment":
        project.run_command("dvc", "add", "data/photos")
        project.run_command("dvc", "exp", "save", "--force")
    tree_before = read_tree(project.root / "data/photos")
    with pytest.raises(
        SteadfitError, match=f"may have no copy:\n  data/photos/a/{image_path.name}\nMove"
    ):
        add_dataset(project.root, photos, None)
    assert read_tree(project.root / "data/photos") == tree_before


def test_add_requires_replace_to_remove_most_files(project, photos, tmp_path):
    tree_before = read_tree(photos)
    same_names = write_class_directories(
        tmp_path / "other/photos", ("a", "b", "c"), images_per_class=70, size=20
    )
    unmounted = save_image(tmp_path / "drive/photos/stray.png", make_band_image(0, 0)).parent
    for original in (same_names, unmounted):
        with pytest.raises(
            SteadfitError, match=r"(?s)of the 211 files .* would be removed.*--replace"
        ):
            add_dataset(project.root, original, None)
    assert read_tree(project.root / "data/photos") == tree_before

    project.run_command("steadfit", "add", unmounted, "--replace")
    assert read_tree(project.root / "data/photos") == read_tree(unmounted)
    project.run_command("git", "restore", "--source=HEAD~", "data/photos.dvc")
    project.run_command("dvc", "checkout", "data/photos.dvc")
    assert read_tree(project.root / "data/photos") == tree_before

    shutil.rmtree(project.root / "data/photos")  # as in a clone before `dvc pull`
    (project.root / ".dvc/cache").rename(tmp_path / "gone")
    with pytest.raises(SteadfitError, match="210 of the 211 files"):
        add_dataset(project.root, unmounted, None)


@linux_only
def test_add_prefers_directories_to_symlinks_and_reports_skipped_paths(project, tmp_path):
    pets = write_class_directories(tmp_path / "pets", ("c1", "c2"))
    outside = write_class_directories(tmp_path / "outside", ("deep",), first_seed=10)
    expected = set(map(str, read_tree(pets))) | {f"c3/{name}" for name in read_tree(outside)}
    links = {"_latest": pets / "c2", "c1/up": tmp_path, "b": outside / "deep", "c3": outside}
    for name, target in links.items():
        (pets / name).symlink_to(target)
    for name in (".22 calibre/a.png", ".DS_Store", "c1/a.png.partial"):
        save_image(pets / name, make_band_image(0, 0), format="PNG")

    output = add_dataset(project.root, pets, None)
    assert set(map(str, read_tree(project.root / "data/pets"))) == expected
    assert "3 links to directories already covered (c1/up, _latest, b)" in output
    assert "1 hidden path (.22 calibre)" in output and "(c1/a.png.partial)" in output

    output = project.run_command("steadfit", "predict", pets)
    assert "pets/c2/1-0.png" in output and "_latest/" not in output and "3 links" in output


@linux_only
def test_unreadable_files_are_reported_before_any_change(project, photos):
    tree_before = read_tree(photos)
    (photos / "a/0-0.png").unlink()
    (photos / "b/gone.png").symlink_to("nowhere")
    (photos / "b/loop.png").symlink_to("loop.png")
    os.mkfifo(photos / "c/pipe")
    with pytest.raises(
        SteadfitError, match=r"(?s)gone.png: a broken symlink.*loop.png.*pipe: not a regular"
    ):
        add_dataset(project.root, photos, None)
    assert read_tree(project.root / "data/photos") == tree_before


@linux_only
def test_killed_add_leaves_the_copy_unchanged_and_no_temp_files(project, photos):
    tree_before = read_tree(photos)
    save_image(photos / "a/0-0.png", make_band_image(0, 99))
    process = project.start_process("python", "-c", KILL_DURING_COPY_SCRIPT, "add", photos)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 10
    while list(project.root.glob("data/**/*.partial")) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert list(project.root.glob("data/**/*.partial")) == []
    assert read_tree(project.root / "data/photos") == tree_before

    add_dataset(project.root, photos, None)
    assert read_tree(project.root / "data/photos") == read_tree(photos)


@pytest.mark.parametrize(
    ("path", "name", "message"),
    [
        ("data/photos", None, "must not track your only copy"),
        ("data/photos/a", "photos", "must not track your only copy"),
        ("..", None, "contains this project"),
        ("docs", "prepared", "cannot be named"),
        ("docs", "../up", "cannot be named"),
        ("gone", None, "does not exist"),
    ],
)
def test_add_rejects_unsafe_paths_and_names(trained_project, path, name, message):
    with pytest.raises(SteadfitError, match=message):
        add_dataset(trained_project.root, trained_project.root / path, name)
