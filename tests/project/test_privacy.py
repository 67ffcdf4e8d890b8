"""Users' images, their names and their labels never enter git."""

import shutil
import subprocess

import pytest
from scmrepo.git import Git

from steadfit.project import template
from steadfit.project.init import create_project
from tests.support.builders import REPOSITORY_ROOT, write_class_directories
from tests.support.projects import Project

USER_DIRECTORIES = [
    "photos",
    "my/deep/set",
    "data/raw",
    "custom/photos",
    "steadfit/photos",
    "plots/a",
]
USER_FILE_NAMES = ["labels.txt", "labels.json", "README", "cat/0001", "cat/a.dcm", "a.PNG", "a.csv"]
USER_FILES = [
    *(f"{directory}/{name}" for directory in USER_DIRECTORIES for name in USER_FILE_NAMES),
    *["labels.txt", "out.json", "predictions", "look.ipynb", "photos/notes.md", "photos/a.yaml"],
    *["photos/.gitignore", "docs/photos/a.png", "tests/photos/a.png", "plots/samples.png"],
]
PROJECT_FILES = [
    *["steadfit/new/a.py", "steadfit/new/page.js", "stages/new.py", "custom/net/layers.py"],
    *["custom/sizes.json", "recipes/new.yaml", "docs/new.md", "docs/new.png", "benchmarks/new.py"],
    *["tests/new/test_a.py", "tests/formats/version-9/prepared/train.npy", "metrics/new.json"],
    *["plots/new.csv", "data/new.yaml", "data/new.dvc", "my/deep/set.dvc", "dvc.lock"],
]


def write_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")


def list_committed_paths(project):
    """Return the paths in any commit or experiment."""
    names = set(project.run_command("git", "log", "--all", "--name-only", "--format=").splitlines())
    assert "plots/curves.png" in names
    return names


def test_gitignore_allows_project_files_and_ignores_user_data(tmp_path):
    shutil.copyfile(REPOSITORY_ROOT / ".gitignore", tmp_path / ".gitignore")
    write_files(tmp_path, USER_FILES + PROJECT_FILES)
    project = Project(tmp_path)
    project.run_command("git", "init")
    project.run_command("git", "add", "--all")
    assert set(project.run_command("git", "ls-files").split()) == {".gitignore", *PROJECT_FILES}

    # DVC reads the rules with both libraries, and must search every directory for .dvc files.
    for library in ("dulwich", "pygit2"):
        with Git(str(tmp_path), backends=[library]) as git:
            unignored_paths = [
                name
                for name in USER_FILES + PROJECT_FILES
                if not git.is_ignored(str(tmp_path / name))
            ]
            assert unignored_paths == PROJECT_FILES
            assert not any(
                git.is_ignored(f"{tmp_path / directory}/") for directory in USER_DIRECTORIES
            )


@pytest.mark.skipif(not (REPOSITORY_ROOT / ".git").exists(), reason="needs the repository")
def test_gitignore_ignores_no_source_file():
    directories = ["steadfit", "stages", "custom", "recipes", "docs", "tests", "benchmarks"]
    command = ["git", "ls-files", "--cached", "--others", "--ignored", "--exclude-standard"]
    ignored_paths = subprocess.check_output(
        [*command, *directories], cwd=REPOSITORY_ROOT, text=True
    ).splitlines()
    ignored_sources = [
        name for name in ignored_paths if "/__pycache__/" not in name and "/." not in name
    ]
    assert ignored_sources == [], "add a line for these to .gitignore"


def test_source_stays_out_of_git_when_extract_runs_is_skipped_or_fails(project):
    photos = write_class_directories(project.root / "secret", images_per_class=20)
    (photos / "cat/0-0.png").rename(photos / "cat/scan")
    rows = [f"{path.parent.name}/{path.name} {path.parent.name}\n" for path in photos.glob("*/*")]
    (photos / "labels.txt").write_text("".join(rows))
    run_extract = ("dvc", "exp", "run", "extract", "-S")

    project.run_command("dvc", "add", "secret")
    project.run_command(*run_extract, "data.source=secret")
    project.run_command("dvc", "remove", "secret.dvc")
    (photos / "labels.txt").touch()  # or DVC would delete the directory as an output
    assert "'extract' didn't change" in project.run_command(*run_extract, "seed=1")
    project.run_command(*run_extract, "data.val_fraction=7", expect_failure=True)
    project.run_command("steadfit", "add", "secret")
    project.commit_all()
    assert not [name for name in list_committed_paths(project) if "secret/" in name]
    assert (photos / "labels.txt").exists()


@pytest.mark.parametrize("is_dvc_tracked", [False, True])
def test_source_that_is_not_gitignored_is_rejected(project, is_dvc_tracked):
    photos = write_class_directories(project.root / "docs/photos")
    (photos / "labels.md").write_text("0-0.png is a cat")
    if is_dvc_tracked:
        project.run_command("dvc", "add", "docs/photos")
    project.set_params(data={"source": "docs/photos"})
    for output in (
        project.run_stage("extract", expect_failure=True),
        project.run_command("steadfit", "add", "docs/photos", "--name=new", expect_failure=True),
    ):
        assert "docs/photos/labels.md" in output and "Move your data out" in output


def test_predict_outputs_stay_out_of_git(project):
    predict = ("steadfit", "predict", "data/photos/a/0-0.png")
    project.run_command(*predict, "--json=predictions.json")
    project.run_command(*predict, "--csv=docs/predictions")
    for option in ("--json=metrics/new.json", "--csv=README.md", "--explain=docs"):
        assert "under reports/ instead" in project.run_command(
            *predict, option, expect_failure=True
        )
    assert project.run_command("git", "status", "--porcelain") == ""


def test_init_stages_no_image_from_the_template(tmp_path, monkeypatch):
    template_files = template.list_template_files() | {
        "custom/photos/a.png": REPOSITORY_ROOT / "plots/curves.png"
    }
    monkeypatch.setattr(template, "list_template_files", lambda: template_files)
    create_project(tmp_path, None)
    staged = set(Project(tmp_path).run_command("git", "ls-files").splitlines())
    assert staged ^ template_files.keys() == {"README.md", "steadfit.lock", "custom/photos/a.png"}


def test_init_in_an_existing_repository_allows_its_source_file_types(tmp_path):
    project = Project(tmp_path)
    project.run_command("git", "init")
    write_files(tmp_path, ["app [1]/main.c", "app [1]/logo.png", "photos/about.md"])
    project.run_command("git", "add", "--all")
    create_project(tmp_path, tmp_path / "photos")
    write_files(
        tmp_path, ["app [1]/more/new.c", "app [1]/a.png", "photos/list.md", "photos/labels.txt"]
    )
    untracked = project.run_command("git", "ls-files", "--others", "--exclude-standard")
    assert untracked == "app [1]/more/new.c\n"
