"""Randomly generated sources: extract returns the ground truth, or fails and suggests it.

Each `generate_*` function writes a source, and returns its ground truth: a dict that maps the
pixel bytes of each labeled image to its (label, split).
"""

import json
import random

import pandas as pd
import pytest

from steadfit.runtime.errors import SteadfitError
from tests.support.builders import save_image
from tests.support.exports import (
    make_label_studio_task,
    make_upload_path,
    write_coco_json,
    write_label_studio_csv,
    write_label_studio_json,
    write_label_studio_json_min,
)
from tests.support.sources import SourceBuilder, get_split_ids, make_noise_image

CLASS_SETS = [("oak", "elm"), ("0", "1", "2"), ("Ankle boot", "NA"), ("train", "bus"), ("é", "07")]
SPLIT_NAME_SETS = [
    {"train": "train", "val": "val", "test": "test"},
    {"train": "Training", "val": "dev", "test": "Testing"},
    {"train": "x_train", "val": "x_valid", "test": "x_test"},
]
PATH_FORMATTERS = [
    lambda path: path,
    lambda path: path.rpartition(".")[0],
    lambda path: path.split("/")[-1],
    lambda path: path.split("/")[-1].rpartition(".")[0],
    lambda path: f"/home/me/old/{path}",
    lambda path: "D:\\data\\" + path.replace("/", "\\"),
]
TABLE_WRITERS = {
    "csv": lambda frame, path, options: frame.to_csv(path, **options),
    "tsv": lambda frame, path, options: frame.to_csv(path, sep="\t", encoding="utf-16", **options),
    "2.csv": lambda frame, path, options: frame.to_csv(
        path, sep=";", lineterminator="\r\n", **options
    ),
    "txt": lambda frame, path, _: frame.to_csv(path, sep=" ", header=False, index=False),
    "xlsx": lambda frame, path, options: frame.to_excel(path, **options),
    "jsonl": lambda frame, path, _: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path, _: frame.to_parquet(path),
}


def write_labeled_images(source, rng, labels, make_path=lambda _, index: f"img/p{index}.png"):
    """Write four images per entry of `labels`, in random order. Return the labels by path."""
    shuffled_labels = rng.sample(labels * 4, 4 * len(labels))
    labels_by_path = {make_path(label, index): label for index, label in enumerate(shuffled_labels)}
    for path in labels_by_path:
        save_image(source.root / path, make_noise_image(path, 4))
    return labels_by_path


def sample_label_set(rng):
    """Return classes or tag sets, optionally with None for unlabeled images."""
    single_labels = [["elm"], ["oak"], ["red ash"]]
    multi_labels = [["elm", "oak"], ["oak", "red ash"]] if rng.random() < 0.4 else []
    return single_labels + multi_labels + rng.choice([[], [None]])


def build_ground_truth(labels_by_path):
    """Return the ground truth of a source that defines no splits."""
    return {
        make_noise_image(path, 4).tobytes(): (";".join(label), "train")
        for path, label in labels_by_path.items()
        if label is not None
    }


def generate_layout(source, rng):
    """Combine a random way of storing labels with a random way of storing splits."""
    classes, split_names = rng.choice(CLASS_SETS), rng.choice(SPLIT_NAME_SETS)
    label_mode = rng.choice(["directories", "file names", "table", "table", "one-hot"])
    split_mode = rng.choice([None, "directories", "column", "files"])
    splits = ["train", *rng.sample(["val", "test"], rng.randint(1, 2))] if split_mode else ["train"]
    path_prefix = rng.choice(["", "images/", "set/photos/"])
    stem_prefix = rng.choice(["", "im", "a b "])
    if label_mode == "file names":
        classes, stem_prefix = CLASS_SETS[0], ""

    assignments = [
        (split, label)
        for split in splits
        for label in classes
        for _ in range(4 if split == "train" else 2)
    ]
    rng.shuffle(assignments)
    image_numbers = rng.sample(range(len(assignments)), len(assignments))
    rows, ground_truth = [], {}
    for number, (split, label) in zip(image_numbers, assignments, strict=True):
        directories = [split_names[split]] if split_mode == "directories" else []
        if label_mode == "directories":
            directories.append(label)
        stem = f"{label}_{number}" if label_mode == "file names" else f"{stem_prefix}{number}"
        path = path_prefix + "/".join([*directories, f"{stem}.png"])
        save_image(source.root / path, make_noise_image(path, 4))
        rows.append((path, label, split))
        ground_truth[make_noise_image(path, 4).tobytes()] = label, split

    format_path, suffix = rng.choice(PATH_FORMATTERS), rng.choice(list(TABLE_WRITERS))
    columns = {rng.choice(["file", "image_id", "Bild"]): [format_path(path) for path, _, _ in rows]}
    if label_mode == "table" or (label_mode == "one-hot" and suffix == "txt"):
        columns[rng.choice(["label", "Class", "Baum"])] = [label for _, label, _ in rows]
    elif label_mode == "one-hot":
        columns |= {name: [int(label == name) for _, label, _ in rows] for name in classes}
    if split_mode == "column":
        columns[rng.choice(["split", "Teil"])] = [split_names[split] for _, _, split in rows]
    if len(columns) > 1 or split_mode == "files":
        extra_columns = {"row": range(len(rows))}
        if label_mode in ("table", "one-hot"):  # otherwise `camera` would be a valid label column
            extra_columns["camera"] = [rng.choice("pq") for _ in rows]
        columns |= {name: cells for name, cells in extra_columns.items() if rng.random() < 0.3}
        frame = pd.DataFrame(columns)[rng.sample(list(columns), len(columns))]
        has_header = label_mode == "one-hot" or rng.random() < 0.8
        options = {"header": has_header, "index": has_header and rng.random() < 0.4}
        for table_split in splits if split_mode == "files" else [None]:
            row_mask = [table_split in (None, split) for _, _, split in rows]
            table_path = source.root / f"{split_names.get(table_split, 'info')}.{suffix}"
            TABLE_WRITERS[suffix](frame[row_mask].reset_index(drop=True), table_path, options)

    unrelated_files = {
        "README.txt": ["Photos such as", rows[0][0], "were taken", "in 2 days"],
        "classes.txt": classes,
        "sample_submission.csv": ["id,label", "0,0", "1,0"],
        f"{path_prefix}.DS_Store": ["x"],
    }
    for name in rng.sample(list(unrelated_files), rng.randint(0, 3)):
        source.write_lines(name, *unrelated_files[name])
    return ground_truth


def generate_annotation_export(source, rng):
    labels = write_labeled_images(source, rng, sample_label_set(rng))
    exporter = rng.choice(
        [
            write_label_studio_json,
            write_label_studio_json_min,
            write_label_studio_csv,
            "coco",
            "vertex",
        ]
    )
    if exporter == "coco":
        write_coco_json(source, {path: label or [] for path, label in labels.items()})
    elif exporter == "vertex":
        records = [
            {
                "imageGcsUri": f"gs://b/{path}",
                "classificationAnnotations": [{"displayName": tag} for tag in label or []],
            }
            for path, label in labels.items()
        ]
        source.write_lines("data.jsonl", *map(json.dumps, records))
    else:
        make_url = rng.choice([make_upload_path, "/data/local-files/?d=me/{}".format])
        tasks = []
        for path, label in labels.items():
            results = [{"choices": label}] * rng.randint(1, 2) if label else []
            skipped_results = rng.choice([[], [None]])
            tasks.append(make_label_studio_task(make_url(path), *results, *skipped_results))
        exporter(source, tasks)
    return build_ground_truth(labels)


def generate_list_cells(source, rng):
    labels = write_labeled_images(source, rng, sample_label_set(rng))
    format_tags = rng.choice([json.dumps, repr, lambda tags: repr(tuple(tags)), ";".join, "|".join])
    unlabeled_marker = rng.choice(["unlabelled", "No label", "UNSORTED"])
    rows = [
        (path, format_tags(tags) if tags else unlabeled_marker) for path, tags in labels.items()
    ]
    source.write_csv(rng.choice(["labels.csv", "submissions.csv"]), ["file", "label"], *rows)
    return build_ground_truth(labels)


def generate_irregular_class_directories(source, rng):
    variant = rng.choice(["unlabeled", "styles", "figures", "duplicates", "extra"])
    unlabeled_marker = rng.choice(["unlabeled", "no_label", "_Unsorted"])
    prefixes = {"styles": ["photo/", "sketch/"], "extra": ["train/"]}.get(variant, [""])
    extra_labels = {"unlabeled": [None], "duplicates": [["elm", "oak"]]}.get(variant, [])

    def make_path(label, index):
        directory = label[0] if label else unlabeled_marker
        return f"{prefixes[index % len(prefixes)]}{directory}/p{index}.png"

    labels = write_labeled_images(source, rng, [["elm"], ["oak"]] * 2 + extra_labels, make_path)
    for path, label in labels.items():
        if label and len(label) > 1:
            source.copy_file(path, path.replace(*label))
    if variant == "figures":
        source.write_images(rng.choice(["docs/{}.png", "Figures/p{}.png", "paper/{}a.jpg"]), 2)
    if variant == "extra":
        source.write_class_images("icons/CLASS/{}.png", 1)
    return build_ground_truth(labels)


def generate_numbers_with_sentinel(source, rng):
    values = rng.choice([["0", "1"], ["1", "2", "3"], ["0.5", "1.25", "4"]])
    labels = write_labeled_images(source, rng, [[value] for value in values] * 3 + [None])
    sentinel = rng.choice(["", "-1", "-999", "99999"])
    rows = ([path, *(label or [sentinel])] for path, label in labels.items())
    source.write_csv("t.csv", ["file", "y"], *rows)
    return build_ground_truth(labels)


def generate_unsupported_sidecar_labels(source, rng):
    """Write labels in per-image files, which no params can read."""
    labels = write_labeled_images(
        source, rng, [["elm"], ["oak"]] * 2, lambda _, index: f"day{index % 2}/p{index}.png"
    )
    suffix, template = rng.choice([("cls", "{}"), ("json", '{{"a": "{}"}}'), ("xml", "<a>{}</a>")])
    for path, label in labels.items():
        source.write_lines(f"{path[:-3]}{suffix}", template.format(*label))


def is_ground_truth(dataset, ground_truth):
    """Return whether `dataset` has exactly the expected images, labels and held-out splits."""
    expected_by_id = {
        image_id: ground_truth.get(image.tobytes(), (None, None))
        for image_id, image in dataset.image_by_id.items()
    }
    expected_labels = {image_id: label for image_id, (label, _) in expected_by_id.items()}
    expected_split_ids = {
        name: {image_id for image_id, (_, split) in expected_by_id.items() if split == name}
        for name in {split for _, split in ground_truth.values()} - {"train"}
    }
    return (
        len(expected_by_id) == len(ground_truth)
        and dataset.label_by_id == expected_labels
        and all(get_split_ids(dataset, name) == ids for name, ids in expected_split_ids.items())
    )


@pytest.mark.parametrize(
    ("generate_source", "source_count", "max_failures"),
    [
        (generate_layout, 100, 38),
        (generate_annotation_export, 25, 12),
        (generate_list_cells, 15, 12),
        (generate_irregular_class_directories, 20, 18),
        (generate_numbers_with_sentinel, 12, 10),
    ],
)
def test_extract_returns_or_suggests_ground_truth(
    tmp_path, generate_source, source_count, max_failures
):
    """`max_failures` prevents extract from passing by reporting every source as ambiguous."""
    failure_count = 0
    for seed in range(source_count):
        (tmp_path / str(seed)).mkdir()
        source = SourceBuilder(tmp_path / str(seed))
        ground_truth = generate_source(source, random.Random(seed))
        try:
            dataset = source.run_extract()
        except SteadfitError as error:
            failure_count += 1
            suggested_datasets = source.apply_suggested_overrides(str(error)).values()
            assert any(is_ground_truth(dataset, ground_truth) for dataset in suggested_datasets), (
                f"{seed}: {error}"
            )
        else:
            is_correct = is_ground_truth(dataset, ground_truth)
            assert is_correct, f"{seed}: {dataset.result.format_summary()}"
    assert failure_count <= max_failures


@pytest.mark.parametrize("seed", range(6))
def test_extract_rejects_unsupported_sidecar_labels(source, seed):
    generate_unsupported_sidecar_labels(source, random.Random(seed))
    [suggested_option] = source.assert_extract_fails("Sidecar label files are not supported")
    assert "data.exclude=" in suggested_option
