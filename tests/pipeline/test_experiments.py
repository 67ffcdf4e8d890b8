import json
import re

import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from steadfit.formats.model import read_model_metadata


def test_experiment_reruns_from_train_and_can_be_compared(project):
    overrides = ("-S", "lr=1e-5", "-S", "shuffle=no", "-S", "nproc=2")
    output = project.run_command("dvc", "exp", "run", "--name=slow", *overrides)
    assert re.findall(r"Running stage '(\w+)", output) == [
        "train",
        "evaluate",
        "audit",
        "report",
        "export",
    ]
    params = read_model_metadata(project.root / "models/model.safetensors").params
    assert (params["lr"], params["shuffle"], params["nproc"]) == (0.00001, False, 2)
    diff = json.loads(project.run_command("dvc", "metrics", "diff", "--json"))
    assert diff["metrics/evaluate.json"]["val.accuracy"]["diff"] < 0
    project.run_command("dvc", "plots", "diff")

    result = json.loads(project.run_command("steadfit", "compare", "HEAD", "sl*", "--json"))
    assert result["verdict"].startswith("HEAD is better than sl*")
    assert result["params"]["lr"] == [0.01, 0.00001]
    assert "matches no experiment" in project.run_command(
        "steadfit", "compare", "nothing", expect_failure=True
    )

    accumulator = EventAccumulator(str(project.root / "runs/slow")).Reload()
    tags = accumulator.Tags()
    assert tags["graph"] and tags["images"] and len(accumulator.Scalars("accuracy/val")) >= 2
    assert {name.split("/")[0] for name in tags["histograms"]} == {"weights", "gradients"}
    steps = project.read_json("metrics/train.json")["steps"]
    assert [event.step for event in accumulator.Scalars("loss/step")] == list(range(1, steps + 1))
    assert accumulator.PluginTagToContent("hparams")


def test_queued_run_uses_its_snapshot_and_runs_lists_every_status(project):
    queue = ("dvc", "exp", "run", "--queue", "-S", "export=[]")
    project.run_command(*queue, "--name=good", "-S", "lr=0.02")
    project.run_command(*queue, "--name=bad", "-S", "lr=-1")
    trainer_path = project.root / "steadfit/training/trainer.py"
    source = trainer_path.read_text()
    trainer_path.write_text("raise SystemExit('the live code ran')")
    project.run_command("dvc", "exp", "run", "--run-all")
    trainer_path.write_text(source)

    overrides = ("-S", "export=[]", "-S", "lr=0.02", "-S", "num_workers=2")
    project.run_command("dvc", "exp", "run", "--name=again", *overrides)
    output = project.run_command("steadfit", "runs", "--csv=runs.csv", "--json=runs.json")
    assert output.count("\ngood ") == 1 and output.splitlines()[-1].startswith("bad ")
    table = pd.read_csv(project.root / "runs.csv").set_index("run")
    assert (
        table.status.to_dict().items()
        >= {"good": "finished", "bad": "failed", "again": "cached"}.items()
    )
    assert (
        table.loc["good"].epoch.tolist() == [1, 2] and table.loc["good"].epoch_seconds.gt(0).all()
    )
    assert table.loc["again"].run_seconds.isna().all()
    assert (table.loc["bad"].lr, "seed" in table) == (-1, False)
    assert len(project.read_json("runs.json")) == len(table)

    queued_model = project.read_bytes("models/model.safetensors")
    assert "epoch 2/2" in project.run_stage("train")
    assert project.read_bytes("models/model.safetensors") == queued_model
