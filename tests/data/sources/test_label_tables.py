"""Label tables in delimited text: headers, separators, columns and invalid rows."""

import unicodedata

import pytest

from steadfit.runtime.errors import SteadfitError
from tests.support.builders import make_band_image, save_image, write_class_directories

# (stem, label) pairs. A stem is CLASS_INDEX-SEED.
ROWS = [
    (f"{class_index}-{seed}", label)
    for class_index, label in enumerate(("cat", "dog"))
    for seed in range(10)
]


@pytest.fixture
def flat_source(tmp_path):
    """Return a directory with the images of `ROWS` in images/, and no labels."""
    for stem, _ in ROWS:
        save_image(tmp_path / f"d/images/{stem}.png", make_band_image(*map(int, stem.split("-"))))
    return tmp_path / "d"


def write_table(directory, header, row_template, footer="", name="labels.csv", rows=ROWS):
    """Write a table file in `directory`, and return `directory`."""
    lines = (
        row_template.format(stem=stem, label=label, index=index)
        for index, (stem, label) in enumerate(rows)
    )
    (directory / name).write_bytes((header + "".join(lines) + footer).encode())
    return directory


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("", "{stem}.png, {label}\n"),
        ("", "{label},{stem}.png\n"),
        ("filename,label\n", "images/{stem}.png,{label}\n"),
        ("Class,Image ID\n", "{label},{stem}\n"),
        ("Bild,Tier\n", "{stem}.png,{label}\n"),
        (",file,width,label,notes\n", '{index},{stem}.png,16,{label},"a, b; c"\n'),
        (",file,animal\n", "{index},{stem}.png,{label}\n"),
        ("file;label\n", "{stem}.png;{label}\n"),
        ("file\tlabel\n", "{stem}.png\t{label}\n"),
        ("\ufefffile,label\r\n", "images\\{stem}.png,{label}\r\n"),
        ("\nfile,label\n,\n", "{stem}.png,{label}\n\n"),
        ("My labels, second try\n2024\n\nfile,label\n", "{stem}.png,{label}\n"),
        ("Labels\n", "{stem}.png,{label}\n"),
        ("file,label,\n", "{stem}.png,{label},a remark\n"),
        ("0,1\n", "{stem}.png,{label}\n"),
        ("file label\n", "{stem}   {label}\n"),
        ("", "/content/drive/My Drive/{stem}.png|{label}\n"),
        ("file,label\n", "C:\\Users\\me\\images\\{stem}.png,{label}\n"),
        ("sep=;\n file ; label ;\n", ' {stem}.PNG ; "{label}" ;\n'),
    ],
)
def test_table_yields_same_arrays_as_class_directories(
    flat_source, tmp_path, prepare, header, row_template
):
    expected = prepare(write_class_directories(tmp_path / "classes")).get_fingerprint()
    assert prepare(write_table(flat_source, header, row_template)).get_fingerprint() == expected


def test_per_split_tables_resolve_identical_file_names(tmp_path, prepare):
    for first_seed, split in ((0, "train"), (50, "test")):
        for seed, (stem, _) in enumerate(ROWS, first_seed):
            save_image(tmp_path / f"d/{split}/{stem}.png", make_band_image(0, seed))
        write_table(tmp_path / "d", "", "{stem},{label}\n", name=f"{split}_labels.csv")
    split_by_id = prepare(tmp_path / "d").split_by_id
    assert len(split_by_id) == 40
    for image_id, split in split_by_id.items():
        assert image_id.startswith("test/") == (split == "test")


def test_sample_submission_is_ignored(flat_source, prepare):
    save_image(flat_source / "test/x.png", make_band_image(0, 50))
    (flat_source / "sample_submission.csv").write_text("id,label\nx,cat\n")
    (flat_source / "test.csv").write_text("id\nx\n")
    dataset = prepare(write_table(flat_source, "id,label\n", "{stem},{label}\n", name="train.csv"))
    assert len(dataset.split_by_id) == 20
    assert "steadfit predict" in dataset.result.format_summary()


def test_split_and_group_columns_are_applied(flat_source, prepare):
    lines = [
        f"{stem},{label},{'test' if stem[2] == '9' else 'train'},p{stem[2]}" for stem, label in ROWS
    ]
    (flat_source / "labels.csv").write_text("\n".join(["id,label,split,Patient", *lines]))
    split_by_id = prepare(flat_source, group="patient", val_fraction=0.4).split_by_id
    for patient in range(10):
        assert split_by_id[f"images/0-{patient}.png"] == split_by_id[f"images/1-{patient}.png"]
    test_ids = sorted(image_id for image_id, split in split_by_id.items() if split == "test")
    assert test_ids == ["images/0-9.png", "images/1-9.png"]


def test_ids_and_labels_are_read_as_strings(tmp_path, prepare):
    labels = ["01", "1", "NA", "None", "null"]
    for index in range(20):
        save_image(tmp_path / f"d/{index:03}.png", make_band_image(0, index))
    save_image(tmp_path / "d" / unicodedata.normalize("NFD", "café.jpg"), make_band_image(1, 0))
    rows = [(f"{index:03}", labels[index % 5]) for index in range(20)] + [("café.jpg", "NA")]
    dataset = prepare(write_table(tmp_path / "d", "id,label\n", "{stem},{label}\n", rows=rows))
    assert set(dataset.classes) == set(labels)
    assert (dataset.label_by_id["007.png"], dataset.label_by_id["café.jpg"]) == ("NA", "NA")


def test_numeric_ids_are_distinguished_from_numeric_labels(tmp_path, prepare):
    for index in range(20):
        save_image(tmp_path / f"d/{index}.png", make_band_image(0, index))
    rows = [(index, index % 2) for index in range(20)]
    dataset = prepare(write_table(tmp_path / "d", "", "{label},{stem}\n", rows=rows))
    assert dataset.label_by_id == {f"{index}.png": str(index % 2) for index in range(20)}


@pytest.mark.parametrize(
    ("header", "footer", "message"),
    [
        ("file,label\n", "missing.png,cat\n", "line 22: no image matches 'missing.png'"),
        ("missing.png,cat\n", "", "line 1: no image matches 'missing.png'"),
        ("missing,cat\n", "", "line 1: no image matches 'missing'"),
        ("file,label\nmissing,bird\n", "", "line 2: no image matches 'missing'"),
        ("", "0-0.png,dog\n", "lines 1, 21: images/0-0.png has several labels: 'cat', 'dog'"),
        (
            "",
            "extra.png,Cat\n",
            r"'Cat' \(labels.csv, line 21\) and 'cat' \(labels.csv, line 1\) differ only in case",
        ),
        ("", "../other/a.png,cat\n", "DVC does not track"),
        ("file,label\n", "extra.png,tabby, small\n", "line 22: it has 3 cells"),
        ("", "same,cat\n", "could be images/same.bmp, images/same.png"),
        ("", 'extra.png,"cat\nsame.png,dog\n', "unclosed quote"),
    ],
)
def test_invalid_rows_are_reported(flat_source, prepare, header, footer, message):
    for name in ("extra.png", "same.png", "same.bmp"):
        save_image(flat_source / "images" / name, make_band_image(0, 99))
    with pytest.raises(SteadfitError, match=message):
        prepare(write_table(flat_source, header, "{stem}.png,{label}\n", footer))


def test_label_column_param_resolves_ambiguity_by_name_or_number(flat_source, prepare):
    write_table(flat_source, "file,animal,color\n", "{stem},{label},gray\n")
    with pytest.raises(SteadfitError, match=r"animal, color\? Set data.label_column"):
        prepare(flat_source)
    expected = prepare(flat_source, label_column="animal").get_fingerprint()
    assert prepare(flat_source, label_column=2).get_fingerprint() == expected


def test_metadata_table_is_not_used_as_labels(tmp_path, prepare):
    directory = write_class_directories(tmp_path / "d")
    write_table(directory, "file,camera\n", "{stem},c{index}\n")
    with pytest.raises(SteadfitError, match=r"data\.table=none"):
        prepare(directory)
    assert prepare(directory, table="none").classes == ("cat", "dog")


def test_label_table_as_source_is_rejected_with_fix(flat_source, prepare):
    write_table(flat_source, "file,label\n", "images/{stem}.png,{label}\n")
    with pytest.raises(SteadfitError, match="one directory that contains both"):
        prepare(flat_source / "labels.csv")


def test_non_utf8_table_is_reported(flat_source, prepare):
    (flat_source / "labels.csv").write_bytes("0-0.png,café\n".encode("cp1252"))
    with pytest.raises(SteadfitError, match="not UTF-8"):
        prepare(flat_source)
