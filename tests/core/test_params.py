"""Parsing and validation of params.yaml, and the file writers that stages use."""

import csv

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from steadfit.core.io import open_atomic, write_csv
from steadfit.core.params import Params, load_params
from steadfit.core.schema import flatten_dict
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import REPOSITORY_ROOT


@pytest.fixture
def parse_params(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "params.yaml").write_bytes(text.encode(encoding))
        return load_params(tmp_path / "params.yaml")

    return write_and_load


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("lr: 1e-05", 0.00001),
        ("shuffle: no", False),
        ("shuffle: 'False'", False),
        ("batch_size: 1000.0", 1000),
        ("batch_size: 1e3", 1000),
        ("max_steps: null", None),
        ("max_steps: None", None),
        ("seed: 0", 0),
        ("widths: 10", (10,)),
    ],
)
def test_yaml_values_are_coerced_to_param_types(parse_params, line, expected):
    assert getattr(parse_params(line), line.partition(":")[0]) == expected


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("lr: -1", "lr = -1: should be greater than 0"),
        ("lr: .nan", "finite"),
        ("epochs: abc", "epochs = 'abc': should be 'auto', or should be a valid integer"),
        ("epochs: true", "should be a number"),
        ("epoch: 3", "epoch: unknown key; did you mean epochs?"),
        ("augment: {flp: true}", "augment.flp: unknown key; did you mean flip?"),
        ("model: resnet18", "should be one of auto, convnet"),
        ("model: timm/hf-hub:someone/model", "should be one of"),
        ("loss: os:system", "should be one of"),
        ("lr: 1\nlr: 2", "line 2"),
        ("lr: [", "not valid YAML"),
        ("", "key: value"),
    ],
)
def test_invalid_params_raise_specific_errors(parse_params, text, expected_message):
    with pytest.raises(SteadfitError) as error:
        parse_params(text)
    assert expected_message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(parse_params, encoding):
    assert parse_params("lr: 0.5\r\nseed: 3\r\n", encoding) == parse_params("lr: 0.5\nseed: 3\n")


def test_params_yaml_has_every_key():
    yaml_values = yaml.safe_load((REPOSITORY_ROOT / "params.yaml").read_text())
    assert flatten_dict(yaml_values).keys() == flatten_dict(Params().model_dump()).keys()


def test_params_doc_has_every_key():
    params_doc = (REPOSITORY_ROOT / "docs/params.md").read_text()
    assert [
        key for key in flatten_dict(Params().model_dump()) if f"`{key}`" not in params_doc
    ] == []


def test_csv_escapes_formulas(tmp_path):
    write_csv(tmp_path / "table.csv", ["x"], [["=1+1"], ["@a"], ["-1+2"], ["-1"], [-1], ["猫"]])
    cells = [row[0] for row in csv.reader((tmp_path / "table.csv").read_text().splitlines())]
    assert cells == ["x", "'=1+1", "'@a", "'-1+2", "-1", "-1", "猫"]


def test_failed_atomic_write_preserves_existing_file(tmp_path):
    (path := tmp_path / "out").write_text("old")
    with pytest.raises(SteadfitError, match="No space"), open_atomic(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


@given(st.lists(st.text('a ,"\r\n').map("x{}".format), min_size=2, max_size=2))
def test_csv_round_trips_quotes_commas_and_newlines(tmp_path_factory, names):
    write_csv(path := tmp_path_factory.mktemp("csv") / "table.csv", ["x", "y"], [names])
    with path.open(newline="") as file:
        assert list(csv.reader(file)) == [["x", "y"], names]
