"""Reading recipes, and writing them into params.yaml."""

import re
import shutil

import pytest
import yaml

from steadfit.core.params import Params, load_params
from steadfit.project.recipes import edit_params, list_recipes, read_recipe
from steadfit.runtime.errors import SteadfitError
from tests.support.builders import REPOSITORY_ROOT

RECIPES_DIRECTORY = REPOSITORY_ROOT / "recipes"


@pytest.fixture
def params_path(tmp_path):
    return shutil.copyfile(REPOSITORY_ROOT / "params.yaml", tmp_path / "params.yaml")


@pytest.mark.parametrize("name", list_recipes(RECIPES_DIRECTORY))
def test_default_recipe_reverts_each_recipe_and_preserves_comments(params_path, name):
    edit_params(params_path, read_recipe(RECIPES_DIRECTORY, "default"))
    original_text = params_path.read_text()
    edit_params(params_path, read_recipe(RECIPES_DIRECTORY, name))
    assert load_params(params_path).model == read_recipe(RECIPES_DIRECTORY, name)["model"]
    edit_params(params_path, read_recipe(RECIPES_DIRECTORY, "default"))
    assert yaml.safe_load(params_path.read_text()) == yaml.safe_load(original_text)
    assert re.findall("#.*", params_path.read_text()) == re.findall("#.*", original_text)


def test_default_recipe_equals_the_schema_defaults():
    assert Params(**read_recipe(RECIPES_DIRECTORY, "default")) == Params()


def test_recipe_resets_the_training_keys_that_it_omits(params_path):
    edit_params(
        params_path, {"dropout": 0.5, "model_args": {"x": 1}, "augment": {"erase": 0.5}, "seed": 7}
    )
    changes = edit_params(params_path, read_recipe(RECIPES_DIRECTORY, "tutorial-cnn"))
    assert ("augment.erase", 0.5, 0) in changes
    params = load_params(params_path)
    assert (params.dropout, params.model_args) == (0, {})
    assert (params.label_smoothing, params.augment.erase) == (0, 0)
    assert (params.augment.flip, params.seed) == (False, 7)


def test_recipe_may_be_partial_and_may_set_only_training_keys(tmp_path):
    (tmp_path / "short.yaml").write_text("augment: {erase: 0.5}\n")
    assert Params(**read_recipe(tmp_path, "short")) == Params(augment={"erase": 0.5})
    with pytest.raises(SteadfitError, match="Choose from: short"):
        read_recipe(tmp_path, "other")
    (tmp_path / "seeded.yaml").write_text("seed: 1\n")
    with pytest.raises(SteadfitError, match="cannot set seed"):
        read_recipe(tmp_path, "seeded")
