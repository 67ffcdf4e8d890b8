"""The `steadfit` command. Subcommands import their dependencies lazily, for a fast startup."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from steadfit import __version__
from steadfit.runtime.errors import SteadfitError, format_list, handle_cli_errors
from steadfit.runtime.serving import DEFAULT_HOST, DEFAULT_PORT

app = Typer(
    description=(
        "Reproducible image classification on DVC. Train with `dvc repro`; these commands do the "
        "rest."
    ),
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

ModelOption = Annotated[
    Path | None, Option("--model", description="An ONNX file. Defaults to the project's model.")
]
CsvOption = Annotated[Path | None, Option("--csv", description="Write the rows to this CSV file.")]
JsonOption = Annotated[
    Path | None, Option("--json", description="Write the rows to this JSON file.")
]
JsonFlag = Annotated[bool, Option("--json", description="Print JSON.")]
PortOption = Annotated[int, Option(ge=0, le=65535, description="0 selects a free port.")]
ComparisonSplit = Literal["auto", "crossval", "val", "test"]


def main() -> None:
    with handle_cli_errors():
        app()


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"steadfit {__version__}")
        raise Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool,
        Option(
            "--version", callback=_print_version, is_eager=True, description="Print the version."
        ),
    ] = False,
) -> None:
    pass


@app.command()
def init(
    directory: Path,
    data: Annotated[
        Path | None, Option(description="Your images: a directory, archive or table.")
    ] = None,
) -> None:
    """Create a new project, with a copy of the pipeline's code."""
    from steadfit.project.init import create_project

    print(create_project(directory, data))


@app.command()
def add(
    path: Annotated[
        Path, Argument(description="Your images: a directory, archive, table or .npz.")
    ],
    name: Annotated[
        str | None, Option(description="The name of the copy. Defaults to the original's.")
    ] = None,
    replace: Annotated[
        bool, Option("--replace", description="Allow removing most of the current dataset.")
    ] = False,
) -> None:
    """Copy your images to data/NAME, version the copy, and set data.source."""
    from steadfit.project.add import add_dataset
    from steadfit.project.repository import require_project_root

    print(add_dataset(require_project_root(), path, name, replace))


@app.command()
def review(
    port: PortOption = 0,
    no_open: Annotated[bool, Option("--no-open", description="Only print the URL.")] = False,
    next_count: Annotated[
        int | None, Option("--next", ge=1, description="Print this many images to label, as CSV.")
    ] = None,
    apply: Annotated[
        Path | None, Option(description="Record a table with `id` and `label`, or `id` and `drop`.")
    ] = None,
    export: Annotated[Path | None, Option(description="Write every image's current label.")] = None,
) -> None:
    """Label images and fix labels, in the browser."""
    from steadfit.review import commands

    if sum(map(bool, (port or no_open, next_count, apply, export))) > 1:
        raise SteadfitError(
            "Choose one of --next, --apply, --export, and the page's options (--port, --no-open)."
        )
    if next_count:
        commands.print_next_images(next_count)
    elif apply:
        commands.apply_label_table(apply)
    elif export:
        commands.export_label_table(export)
    else:
        commands.open_review_page(port, open_browser=not no_open)


@app.command()
def recipe(name: Annotated[str | None, Argument()] = None) -> None:
    """List the recipes, or write one into params.yaml."""
    from steadfit.project.recipes import edit_params, list_recipes, read_recipe
    from steadfit.project.repository import require_project_root

    root = require_project_root()
    if name is None:
        for recipe_name, description in list_recipes(root / "recipes").items():
            print(f"{recipe_name:<16}{description}")
        return
    changes = edit_params(root / "params.yaml", read_recipe(root / "recipes", name))
    for key, old_value, new_value in changes:
        print(f"{key}: {json.dumps(old_value)} -> {json.dumps(new_value)}".replace('"', ""))
    print("Run `dvc repro` or `dvc exp run`." if changes else f"params.yaml already holds {name}.")


@app.command()
def runs(
    epochs: Annotated[bool, Option("--epochs", description="Show one row per epoch.")] = False,
    csv_path: CsvOption = None,
    json_path: JsonOption = None,
) -> None:
    """List the runs, best first. The output files have one row per run and epoch."""
    from steadfit.core.io import write_csv, write_json
    from steadfit.project.repository import require_project_root
    from steadfit.project.runs import (
        build_epoch_rows,
        build_ranked_rows,
        collect_runs,
        find_differing_params,
        format_run_table,
    )

    root = require_project_root()
    summaries = collect_runs(root)
    if not summaries:
        raise SteadfitError("There are no runs yet. Start one with `dvc exp run`.")
    param_keys = find_differing_params(summaries, root)
    epoch_rows = build_epoch_rows(summaries, param_keys)
    print(format_run_table(epoch_rows if epochs else build_ranked_rows(summaries, param_keys)))
    if csv_path:
        write_csv(csv_path, list(epoch_rows[0]), (list(row.values()) for row in epoch_rows))
    if json_path:
        write_json(json_path, epoch_rows)


@app.command()
def compare(
    a: Annotated[
        str, Argument(description="A revision, experiment, 'pattern-*' or workspace.")
    ] = "HEAD",
    b: Annotated[str, Argument(description="The same, for the runs to compare.")] = "workspace",
    split: Annotated[
        ComparisonSplit, Option(description="auto is the primary split, or val if that is test.")
    ] = "auto",
    as_json: JsonFlag = False,
    markdown: Annotated[bool, Option("--markdown", "--md", description="Print Markdown.")] = False,
) -> None:
    """Test whether two revisions or experiments differ significantly."""
    from steadfit.evaluation.compare.comparison import compare_run_groups
    from steadfit.evaluation.compare.formatting import format_comparison
    from steadfit.project.repository import require_project_root
    from steadfit.project.revisions import load_revision_predictions

    root = require_project_root()
    runs_a = load_revision_predictions(root, a)
    runs_b = load_revision_predictions(root, b)
    comparison = compare_run_groups((a, b), runs_a, runs_b, split)
    if as_json:
        print(json.dumps(comparison.to_json_dict(), indent=2))
    else:
        print(format_comparison(comparison, markdown))


@app.command()
def verify() -> None:
    """Rebuild the outputs in dvc.lock from scratch. Exits 0 only if they are byte-identical."""
    from steadfit.project.repository import require_project_root
    from steadfit.project.verify import verify_project

    result = verify_project(require_project_root())
    print(result.message)
    sys.exit(result.exit_code)


@app.command()
def repair() -> None:
    """Move corrupt files out of DVC's cache, so that they can be rebuilt."""
    from steadfit.project.repair import repair_dvc_cache
    from steadfit.project.repository import require_project_root

    print(repair_dvc_cache(require_project_root()))


@app.command()
def predict(
    paths: Annotated[list[Path], Argument(description="Images, directories or archives.")],
    model_path: ModelOption = None,
    csv_path: CsvOption = None,
    json_path: JsonOption = None,
    top_k: Annotated[int, Option(ge=1, description="The number of classes per image.")] = 1,
    threshold: Annotated[
        float, Option(ge=0, le=1, description="Abstain below this confidence.")
    ] = 0,
    heatmap_directory: Annotated[
        Path | None, Option("--explain", description="Write heatmaps into this directory.")
    ] = None,
) -> None:
    """Predict the labels of images. Exits 1 if any image is unreadable."""
    from steadfit.project.predict import (
        ProjectPredictCommand,
        check_outputs_are_gitignored,
        load_predictor,
    )

    check_outputs_are_gitignored(csv_path, json_path, heatmap_directory)
    command = ProjectPredictCommand(load_predictor(model_path), csv_path, json_path)
    if heatmap_directory:
        from steadfit.project.explain import HeatmapWriter

        command.on_result = HeatmapWriter(command.predictor, heatmap_directory).write_heatmap
    failure_count = command.run(paths, top_k, threshold)
    if failure_count > 0:
        sys.exit(1)


@app.command()
def score(
    source: Annotated[
        Path, Argument(description="Labeled images, in any format that data.source accepts.")
    ],
    model_path: ModelOption = None,
    minimum: Annotated[float | None, Option("--min", description="Exit 1 below this.")] = None,
    maximum: Annotated[float | None, Option("--max", description="Exit 1 above this.")] = None,
    metric: Annotated[
        str | None, Option(description="Any key of --json. Defaults to the primary metric.")
    ] = None,
    group: Annotated[str | None, Option(description="Same as data.group.")] = None,
    table: Annotated[str, Option(description="Same as data.table.")] = "auto",
    file_column: Annotated[str, Option(description="Same as data.file_column.")] = "auto",
    label_column: Annotated[str, Option(description="Same as data.label_column.")] = "auto",
    overrides: Annotated[list[str] | None, Option("-S", description="Any data.KEY=VALUE.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a model on new labeled images."""
    from steadfit.data.ambiguity import apply_overrides
    from steadfit.project.predict import load_predictor
    from steadfit.project.score import score_source

    options = {
        "group": group,
        "table": table,
        "file_column": file_column,
        "source": source,
        "label_column": label_column,
    }
    params = apply_overrides(options, overrides or [])
    command_line = shlex.join(["steadfit", *sys.argv[1:]])
    result = score_source(load_predictor(model_path), params, command_line)
    print(json.dumps(result.to_metrics(), indent=2) if as_json else result)
    if result.read_errors:
        raise SteadfitError(
            f"These images are unreadable, and were not scored:{format_list(result.read_errors)}"
        )
    result.check_metric_bounds(metric, minimum, maximum)


@app.command()
def serve(
    model_path: ModelOption = None,
    host: Annotated[
        str, Option(description="0.0.0.0 accepts connections from other machines.")
    ] = DEFAULT_HOST,
    port: PortOption = DEFAULT_PORT,
) -> None:
    """Serve predictions over HTTP, with a page for uploading images."""
    from steadfit.project.predict import load_predictor
    from steadfit.runtime.serving import server

    server.serve_model(load_predictor(model_path), host, port)


@app.command()
def pack(
    name: Annotated[str, Option(description="The name of the package and of its command.")],
    output_directory: Annotated[
        Path, Option("--out", description="The directory to write the wheel into.")
    ] = Path("dist"),
    version: Annotated[
        str | None, Option(description="Such as 1.2. Defaults to a hash of the content.")
    ] = None,
) -> None:
    """Package the model as a wheel that needs neither steadfit nor torch."""
    from steadfit.project.pack.package import pack_model
    from steadfit.project.repository import require_project_root

    print(pack_model(require_project_root(), name, output_directory, version))


@app.command()
def upgrade(
    overwrite: Annotated[
        bool, Option("--overwrite", description="Also replace the files that you have edited.")
    ] = False,
) -> None:
    """Update this project's copy of the code and the manual from the installed steadfit."""
    from steadfit.project.repository import require_project_root
    from steadfit.project.upgrade import upgrade_project

    print(upgrade_project(require_project_root(), overwrite))
