"""`steadfit upgrade`, from real and simulated earlier releases."""

import io
import json
import re
import subprocess
import sys
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadfit import __version__
from steadfit.core.params import Params, load_params
from steadfit.core.schema import flatten_dict, read_yaml
from steadfit.project import template
from steadfit.project.init import create_project
from steadfit.project.template import RELEASE_LOCK_FILENAME, ReleaseManifest
from steadfit.project.upgrade import upgrade_params, upgrade_project
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import REPOSITORY_ROOT, write_class_directories
from tests.support.projects import FAST_PARAMS, Project, linux_only

COMMIT_BY_VERSION = {"0.1.0": "149f6bc", "0.2.0": "0d63d29", "0.3.0": "651cb1a"}
CHANGED_FILE, REMOVED_FILE, ADDED_FILE = "stages/train.py", "steadfit/gone.py", "docs/review.md"


def open_project(root):
    project = Project(root)
    project.run_command("git", "config", "user.name", "test")
    project.run_command("git", "config", "user.email", "test@localhost")
    return project


def read_all_files(project):
    paths = (path for path in project.root.rglob("*") if ".git" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def append_text(project, name, text):
    with (project.root / name).open("a") as file:
        file.write(text)


@linux_only
@pytest.mark.parametrize("version", COMMIT_BY_VERSION)
def test_a_project_of_each_release_upgrades_reproduces_and_compares(version, tmp_path):
    archive = subprocess.run(
        ["git", "archive", COMMIT_BY_VERSION[version]], cwd=REPOSITORY_ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("This clone lacks the release's commit.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / "release", filter="data")
    write_class_directories(tmp_path / "photos/train", images_per_class=40)
    write_class_directories(tmp_path / "photos/test", images_per_class=10, first_seed=40)
    init = "init", tmp_path / "old", "--data", tmp_path / "photos"
    Project(tmp_path / "release").run_command(sys.executable, "-m", "steadfit", *init)
    project = open_project(tmp_path / "old")
    project.set_params(**FAST_PARAMS, tensorboard=False, export=[])
    append_text(project, "params.yaml", "# user edit\n")
    project.run_command("dvc", "repro")
    project.commit_all()
    before = flatten_dict(read_yaml(project.root / "params.yaml"))

    output = project.run_command("steadfit", "upgrade")
    assert f"from {version} to {__version__}" in output
    assert ("data.test_fraction was" in output) == (before["data.test_fraction"] == 0.1)
    for name, template_path in template.list_template_files().items():
        if not name.startswith(("custom/", "params.yaml")):
            assert project.read_bytes(name) == template_path.read_bytes(), name
    tracked_paths = set(
        project.run_command("git", "ls-files", "steadfit", "stages", "docs").split()
    )
    assert project.run_command("git", "ls-files", ".python-version")
    assert tracked_paths <= template.list_template_files().keys()
    after = flatten_dict(read_yaml(project.root / "params.yaml"))
    defaults = flatten_dict(read_yaml(REPOSITORY_ROOT / "params.yaml"))
    assert after == defaults | before | {"data.test_fraction": "auto"}
    text = project.read_bytes("params.yaml").decode()
    assert "# user edit" in text
    if "effort" not in before:
        assert re.search(r"\neffort: normal +# preset for photos", text)

    project.run_command("dvc", "repro")
    assert json.loads(project.run_command("steadfit", "compare", "--json"))["split"] == "val"
    project.commit_all()
    assert "already" in project.run_command("steadfit", "upgrade")


def test_releases_without_a_lock_file_have_a_manifest():
    """From 0.3.0 on, a project has its manifest in steadfit.lock."""
    versions = [release.version for release in template.load_legacy_releases()]
    assert versions == ["0.1.0", "0.2.0"]
    assert f"\n## {__version__}\n" in (REPOSITORY_ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


PARAMS_LINES = (
    (REPOSITORY_ROOT / "params.yaml").read_text(encoding="utf-8").splitlines(keepends=True)
)
VALUE_LINES = [line for line in PARAMS_LINES if re.match(r" *\w+: \S", line)]


@settings(max_examples=15)
@given(st.sets(st.sampled_from(VALUE_LINES), max_size=2), st.sampled_from(["\n", "\r\n"]))
def test_missing_params_get_their_default_and_comment(tmp_path_factory, missing_lines, newline):
    path = tmp_path_factory.mktemp("params") / "params.yaml"
    path.write_text(
        "".join(line for line in PARAMS_LINES if line not in missing_lines), newline=newline
    )
    update = upgrade_params(path, REPOSITORY_ROOT / "params.yaml", __version__)
    path.write_bytes(update.content)
    assert len(update.added_keys) == len(missing_lines) and load_params(path) == Params()
    assert all(line.partition("# ")[2] in path.read_text() for line in PARAMS_LINES)


@pytest.mark.parametrize(
    ("old_version", "old_fraction", "expected_fraction"),
    [("0.1.0", 0.1, "auto"), ("0.2.0", 0.1, "auto"), ("0.2.0", 0.2, 0.2), ("0.3.0", 0.1, 0.1)],
)
def test_test_fraction_is_reset_only_where_it_was_the_default(
    tmp_path, old_version, old_fraction, expected_fraction
):
    path = tmp_path / "params.yaml"
    path.write_text(f"data:\n  test_fraction: {old_fraction}  # user comment\n")
    path.write_bytes(upgrade_params(path, REPOSITORY_ROOT / "params.yaml", old_version).content)
    assert load_params(path).data.test_fraction == expected_fraction
    assert "# user comment" in path.read_text()


@pytest.fixture
def old_project(tmp_path):
    """A project of a simulated earlier release, in which a few files differ from the template."""
    create_project(tmp_path / "old", None)
    project = open_project(tmp_path / "old")
    for name in (
        CHANGED_FILE,
        REMOVED_FILE,
        ".gitignore",
        "recipes/long.yaml",
        "custom/example.py",
    ):
        append_text(project, name, "# old\n")
    (project.root / ADDED_FILE).unlink()
    names = {*template.list_template_files(), REMOVED_FILE} - {ADDED_FILE}
    ReleaseManifest.from_files({name: project.root / name for name in names}).save(
        project.root / RELEASE_LOCK_FILENAME
    )
    project.commit_all()
    return project


def test_upgrade_preserves_user_edits_and_git_reset_reverts_it(old_project):
    user_files = [
        "recipes/long.yaml",
        "recipes/user.yaml",
        ".dvc/config",
        "stages/audit.py",
        "docs/my.md",
    ]
    for name in (*user_files, ".gitignore"):
        append_text(old_project, name, "# user edit\n")
    (old_project.root / "recipes/gpu-cifar.yaml").unlink()
    old_project.commit_all()
    before = read_all_files(old_project)

    upgrade_project(old_project.root, overwrite=False)
    changes = old_project.run_command(
        "git", "diff", "HEAD", "--name-status", "--no-renames"
    ).split()
    assert dict(zip(changes[1::2], changes[::2], strict=True)) == {
        ".gitignore": "M",
        ADDED_FILE: "A",
        CHANGED_FILE: "M",
        RELEASE_LOCK_FILENAME: "M",
        REMOVED_FILE: "D",
    }
    assert (
        old_project.read_bytes(".gitignore")
        == (REPOSITORY_ROOT / ".gitignore").read_bytes() + b"# user edit\n"
    )
    old_project.run_command("git", "reset", "--hard")
    assert read_all_files(old_project) == before


def test_edited_files_are_listed_and_require_overwrite(old_project):
    for name in (CHANGED_FILE, REMOVED_FILE, ADDED_FILE):
        append_text(old_project, name, "# user edit\n")
    old_project.commit_all()
    before = read_all_files(old_project)
    with pytest.raises(SteadfitError, match=f"{ADDED_FILE}\n  {CHANGED_FILE}\n  {REMOVED_FILE}\n"):
        upgrade_project(old_project.root, overwrite=False)
    assert read_all_files(old_project) == before
    assert CHANGED_FILE in upgrade_project(old_project.root, overwrite=True)
    assert old_project.read_bytes(CHANGED_FILE) == (REPOSITORY_ROOT / CHANGED_FILE).read_bytes()


def test_untracked_file_is_never_overwritten(old_project):
    append_text(old_project, ".gitignore", f"/{ADDED_FILE}\n")
    append_text(old_project, ADDED_FILE, "user content")
    old_project.commit_all()
    with pytest.raises(SteadfitError, match="git has no copy"):
        upgrade_project(old_project.root, overwrite=True)
    assert old_project.read_bytes(ADDED_FILE) == b"user content"


@pytest.mark.parametrize("name", ["params.yaml", "custom/new.py"])
def test_uncommitted_changes_are_rejected(old_project, name):
    append_text(old_project, name, "# user edit\n")
    with pytest.raises(SteadfitError, match=f"(?s)Commit these.*{name}"):
        upgrade_project(old_project.root, overwrite=True)


def test_upgrade_rejects_the_project_copy_and_downgrades(old_project):
    assert "project's copy" in old_project.run_command(
        sys.executable, "-m", "steadfit", "upgrade", expect_failure=True
    )
    ReleaseManifest("0.10.0", {}).save(old_project.root / RELEASE_LOCK_FILENAME)
    old_project.commit_all()
    with pytest.raises(SteadfitError, match="newer"):
        upgrade_project(old_project.root, overwrite=True)


def test_version_option_prints_the_version(tmp_path):
    assert Project(tmp_path).run_command("steadfit", "--version") == f"steadfit {__version__}\n"
