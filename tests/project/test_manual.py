"""Run the manual's shell commands verbatim, from a user's images to a shared baseline."""

import json
import os
import re
import shutil
import subprocess

from steadfit.project.init import create_project
from tests.support.builders import (
    REPOSITORY_ROOT,
    make_band_image,
    save_image,
    write_class_directories,
)
from tests.support.projects import (
    FAST_PARAMS,
    Project,
    extract_shell_blocks,
    find_shell_block,
    linux_only,
)
from tests.support.review import start_review_server
from tests.support.serving import start_prediction_server, symlink_dependencies

pytestmark = linux_only

# Its .venv activates this environment. test_make.py tests the real target.
STUB_MAKEFILE = """
venv:
\tmkdir -p .venv/bin && echo 'PATH="{path}"' > .venv/bin/activate
"""


def parse_suggested_commands(output):
    """Return the indented commands at the end of a message."""
    return [line.strip() for line in output.splitlines() if line.startswith("  ")]


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in files}


def assert_metrics_diff_uses_the_new_baseline(project):
    diff = json.loads(project.run_command("dvc", "metrics", "diff", "--all", "--json"))
    assert diff["metrics/extract.json"]["classes"] == {"old": 2, "new": 2, "diff": 0}
    assert diff["metrics/train.json"]["train_loss"]["diff"] != 0


def test_readme_commands_produce_a_baseline_that_a_clone_can_pull(project, tmp_path):
    # The committed results are of three other classes, as a clone's are of Fashion-MNIST.
    project.run_command("git", "rm", "data/photos.dvc")
    shutil.rmtree(project.root / "data/photos")
    project.set_params(tensorboard=False)
    project.commit_all()
    photos = write_class_directories(tmp_path / "home/photos", images_per_class=20)
    save_image(project.root / "new-photo.jpg", make_band_image(0, 77))
    project.environment["HOME"] = str(photos.parent)

    readme_block = find_shell_block("steadfit add", REPOSITORY_ROOT / "README.md")
    output = project.run_command("sh", "-ec", readme_block)
    project.run_command("dvc", "exp", "run", "--name=first", "-S", "lr=0.001", "-S", "export=[]")
    assert_metrics_diff_uses_the_new_baseline(project)
    advice = parse_suggested_commands(output.partition("Next")[2])[:3]
    assert all(command in readme_block for command in advice) and "git commit" in advice[-1]

    save_image(photos / "cat/0-99.png", make_band_image(0, 99))
    originals = read_tree(photos)
    project.run_command("git", "clean", "-fd")
    project.run_command("dvc", "exp", "apply", "first")
    sharing_doc = REPOSITORY_ROOT / "docs/sharing.md"
    project.run_command("sh", "-ec", find_shell_block("dvc repro", sharing_doc))
    project.run_command(
        "sh", "-ec", find_shell_block("dvc push", sharing_doc).replace("/mnt/shared", str(tmp_path))
    )

    project.run_command("git", "clone", ".", tmp_path / "colleague")
    colleague = Project(tmp_path / "colleague")
    colleague.run_command("sh", "-ec", find_shell_block("dvc pull", sharing_doc))
    assert read_tree(colleague.root / "data/photos") == read_tree(photos) == originals
    assert colleague.get_stale_stages() == set()
    committed_paths = project.run_command("git", "log", "--all", "--name-only", "--format=")
    assert "plots/curves.png" in committed_paths
    assert not re.search(r"\d-\d+\.png|samples\.png|new-photo|\nreports/", committed_paths)


def test_init_advice_and_readme_produce_a_baseline(tmp_path):
    photos = write_class_directories(tmp_path / "photos", images_per_class=20)
    advice = parse_suggested_commands(create_project(tmp_path / "pets", photos))
    project = Project(tmp_path / "pets")
    project.run_command("git", "config", "user.name", "test")
    project.run_command("git", "config", "user.email", "test@localhost")
    project.set_params(**FAST_PARAMS, export=[], tensorboard=False)
    (project.root / "Makefile").write_text(STUB_MAKEFILE.format(path=project.environment["PATH"]))
    # As after `uvx steadfit init`, neither dvc nor steadfit is on PATH.
    project.run_command("bash", "-ec", "\n".join([f"PATH={os.defpath}", *advice]))

    start, change = extract_shell_blocks(project.root / "README.md")
    _make, _activate, *commit = start.splitlines()
    assert commit == advice[-2:]
    project.run_command("sh", "-ec", change)
    assert_metrics_diff_uses_the_new_baseline(project)


def test_walkthrough_trains_reviews_packs_and_serves_a_model(tmp_path, monkeypatch):
    """Tiny backbones replace the download, and this environment replaces the package index."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    start, train, review, retrain, change, revert, ship, serve, request = extract_shell_blocks(
        REPOSITORY_ROOT / "docs/walkthrough.md"
    )
    photos = write_class_directories(
        tmp_path / "leaves", ("healthy", "rust"), images_per_class=20, size=48, channels=3
    )
    save_image(photos / "unsorted/1.png", make_band_image(1, 77, size=48, channels=3))
    project = Project(tmp_path / "leaf-project")
    project.environment |= {"HOME": str(tmp_path), "BROWSER": "true", "PIP_NO_INDEX": "1"}
    (tmp_path / ".gitconfig").write_text("[user]\nname = test\nemail = test@localhost\n")
    subprocess.run(["sh", "-ec", start], cwd=tmp_path, env=project.environment, check=True)
    project.use_tiny_backbones()
    project.set_params(input_size=56)
    assert "On crossval: accuracy" in project.run_command("sh", "-ec", train)

    with start_review_server(project, review.split()) as client:
        client.wait_until_idle()
        [image] = client.call_api("queue", {})
        client.call_api("decide", {"items": [{"image": image["image"], "label": ["rust"]}]})
    assert "Applied 1 decision" in project.run_command("sh", "-ec", retrain)
    assert "effort" in project.run_command("sh", "-ec", change).rpartition("Ran experiment")[2]
    project.run_command("sh", "-ec", revert)
    assert project.get_stale_stages() == set()

    del project.environment["PYTHONPATH"]
    project.environment["PIP_NO_DEPS"] = "1"
    project.run_command("sh", "-ec", ship)
    symlink_dependencies(*project.root.glob("dist/*.whl"), tmp_path / "leaf-server")
    save_image(project.root / "photo.jpg", make_band_image(1, 78, size=48, channels=3))
    project.run_command("steadfit", "predict", "photo.jpg", "--json=reports/photo.json")
    with start_prediction_server(project, *serve.replace("~", str(tmp_path)).split()) as server:
        output = project.run_command("sh", "-ec", request.replace("127.0.0.1:8000", server.host))
    [expected] = project.read_json("reports/photo.json")
    assert json.loads(re.search(r"\{.*\}", output)[0]) == expected | {"path": None}


def test_every_doc_link_resolves_to_a_file_and_heading():
    def list_anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in (*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in list_anchors(target), (page, path, anchor)
