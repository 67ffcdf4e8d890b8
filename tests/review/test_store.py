"""Tests of the scripted review workflow, and of the durability of decisions."""

import resource

from PIL import Image

from tests.support.builders import REPOSITORY_ROOT
from tests.support.projects import Project, find_shell_block, linux_only
from tests.support.review import (
    export_review_labels,
    get_next_unlabeled_rows,
    get_true_label,
    run_review_apply,
    start_review_server,
)

pytestmark = linux_only

MODEL_PATH = "models/model.safetensors"
LOG_PATH = "data/decisions/decisions.jsonl"


def apply_true_labels(project, image_ids):
    run_review_apply(project, [(image_id, get_true_label(image_id)) for image_id in image_ids])


def test_scripted_labels_train_reach_a_clone_and_reproduce(unlabeled_project, photos, tmp_path):
    project = unlabeled_project
    original_files = {path: path.read_bytes() for path in photos.iterdir()}
    assert "steadfit review" in project.run_stage("extract", expect_failure=True)
    first_batch = get_next_unlabeled_rows(project, 24)
    first_ids = [row["id"] for row in first_batch]
    assert len(set(first_ids)) == 24 and not any(row["suggestion"] for row in first_batch)
    apply_true_labels(project, first_ids)

    second_batch = get_next_unlabeled_rows(project, 16)
    second_ids = [row["id"] for row in second_batch]
    assert not set(first_ids) & set(second_ids)
    assert sum(not row["suggestion"] for row in second_batch) == 4  # the holdout fraction is 25%
    output = project.run_command("dvc", "repro")
    assert "Applied 24 decisions" in output
    assert "18 labeled images were not sampled at random" in output
    assert "0 of 24 images are new" in output  # review has cached their features
    project.commit_all()
    first_model = project.read_bytes(MODEL_PATH)

    apply_true_labels(project, second_ids)
    project.run_command("dvc", "exp", "run")
    assert project.read_json("metrics/extract.json")["images"]["unlabelled"] == 50
    project.commit_all()
    project.run_command("dvc", "remote", "add", "--default", "store", tmp_path / "store")
    project.commit_all()
    project.run_command("dvc", "push", "--all-commits")

    project.run_command("git", "clone", ".", tmp_path / "clone")
    clone = Project(tmp_path / "clone")
    assert "dvc pull" in clone.run_command("steadfit", "review", "--next", "1", expect_failure=True)
    clone.run_command("dvc", "pull")
    assert export_review_labels(clone) == export_review_labels(project)

    project.run_command("git", "checkout", "HEAD~2")
    project.run_command("dvc", "checkout")
    project.run_command("dvc", "repro", "--force", "--no-run-cache", "train")
    assert project.read_bytes(MODEL_PATH) == first_model
    git_history = project.run_command("git", "log", "--all", "--patch", "--", "data")
    assert "decisions.jsonl.dvc" in git_history and '"marks"' not in git_history
    assert {path: path.read_bytes() for path in photos.iterdir()} == original_files


def test_decisions_are_restored_after_destructive_git_and_dvc_commands(unlabeled_project):
    project, expected_labels = unlabeled_project, {}
    log_file = project.root / LOG_PATH
    scripts = [
        "git checkout -- . && dvc checkout -f data/decisions/decisions.jsonl.dvc",
        "git reset --hard HEAD~1 && rm data/decisions/decisions.jsonl",
        "git clean -fdx --exclude=models/weights",
    ]
    for index, script in enumerate(scripts):
        image_id = f"0-{3 * index}.png"
        expected_labels[image_id] = "oak"
        run_review_apply(project, [(image_id, "oak")])
        project.run_command("sh", "-ec", script)
        assert b"oak" not in (log_file.read_bytes() if log_file.exists() else b"")
        assert export_review_labels(project) == expected_labels
        assert log_file.read_bytes().count(b"oak") == len(expected_labels)


def test_decisions_are_restored_after_applying_an_earlier_experiment(unlabeled_project):
    project = unlabeled_project
    *earlier_ids, last_id = [f"{index % 3}-{index}.png" for index in range(13)]
    apply_true_labels(project, earlier_ids)
    project.run_command("dvc", "exp", "run", "--name=first", "extract")
    run_review_apply(project, [(last_id, "lime")])
    project.run_command("dvc", "exp", "apply", "first")
    assert b"lime" not in project.read_bytes(LOG_PATH)
    assert export_review_labels(project)[last_id] == "lime"


def test_documented_commands_merge_the_decisions_of_two_clones(unlabeled_project, tmp_path):
    def push_label(project, image_id, label):
        run_review_apply(project, [(image_id, label)])
        project.commit_all()
        project.run_command("dvc", "push")

    project, clone = unlabeled_project, Project(tmp_path / "clone")
    project.run_command("dvc", "remote", "add", "--default", "store", tmp_path / "store")
    push_label(project, "0-0.png", "oak")
    identity_options = "--config=user.name=test", "--config=user.email=test@localhost"
    project.run_command("git", "clone", *identity_options, ".", clone.root)
    clone.run_command("dvc", "pull", LOG_PATH)
    push_label(clone, "1-1.png", "elm")
    push_label(project, "2-2.png", "ash")

    output = project.run_command("git", "pull", "--no-rebase", clone.root, expect_failure=True)
    assert "CONFLICT" in output
    commands = find_shell_block("--theirs", REPOSITORY_ROOT / "docs/review.md").splitlines()
    assert commands.pop(2) == "steadfit review"
    project.run_command("sh", "-ec", "\n".join(commands[:2]))
    assert export_review_labels(project) == {"0-0.png": "oak", "1-1.png": "elm", "2-2.png": "ash"}
    project.run_command("sh", "-ec", commands[2])
    assert project.run_command("git", "status", "--porcelain") == ""


def test_acknowledged_decisions_survive_sigkill_and_a_concurrent_writer(unlabeled_project):
    project = unlabeled_project
    with start_review_server(project) as server:
        first_view, second_view, *_ = server.call_api("queue", {})
        server.call_api("decide", {"items": [{"image": first_view["image"], "label": ["oak"]}]})
        run_review_apply(project, [("1-1.png", "ash"), ("1-4.png", "ash")])
        server.call_api("decide", {"items": [{"image": second_view["image"], "label": ["elm"]}]})
        server.process.kill()
    assert all(name in project.read_bytes(LOG_PATH) for name in (b"oak", b"elm", b"ash"))
    assert export_review_labels(project) == {
        first_view["id"]: "oak",
        "1-1.png": "ash",
        "1-4.png": "ash",
        second_view["id"]: "elm",
    }


def test_full_disk_rejects_new_decisions_and_preserves_earlier_ones(unlabeled_project, photos):
    project = unlabeled_project
    for path in photos.iterdir():  # the scan writes small images' pixels to a temporary file
        with Image.open(path) as image:
            thumbnail = image.crop((0, 0, 6, 6))
        thumbnail.save(path)
    run_review_apply(project, [("0-0.png", "oak")])
    original_log = project.read_bytes(LOG_PATH)

    prefix = "long name " * 15
    rows = [(path.name, prefix + get_true_label(path.name)) for path in photos.iterdir()]
    # The temporary files fit within the limit, and the decisions do not.
    max_bytes = sum(len(name) + len(label) + 3 for name, label in rows) + 100

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    output = run_review_apply(project, rows, expect_failure=True, preexec_fn=limit_file_size)
    assert LOG_PATH in output and "free space" in output
    assert project.read_bytes(LOG_PATH) == original_log
    assert export_review_labels(project) == {"0-0.png": "oak"}
