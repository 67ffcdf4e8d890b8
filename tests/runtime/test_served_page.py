"""The page of `steadfit serve`, in Chromium, and the number format that it shares with reports."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from playwright.sync_api import expect

from steadfit.runtime.postprocess import format_number
from tests.support.builders import REPOSITORY_ROOT
from tests.support.projects import Project, linux_only
from tests.support.serving import start_prediction_server

pytestmark = linux_only
MODEL_DIRECTORY = REPOSITORY_ROOT / "tests/formats/version-2"
IMAGE_PATH = MODEL_DIRECTORY / "large.jpg"


def start_server(working_directory, model_name, port=0):
    command = "steadfit", "serve", "--model", MODEL_DIRECTORY / f"{model_name}.onnx"
    return start_prediction_server(Project(working_directory), *command, port=port)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("server"), "frozen") as server:
        yield server


def submit_file(page, path=IMAGE_PATH):
    """Upload `path`, and return the locator of its result."""
    page.locator("input").set_input_files(path)
    return page.locator("article").first


def show_mocked_prediction(page, **prediction):
    page.route("**/predict*", lambda route: route.fulfill(json=[prediction]))
    return submit_file(page)


def test_page_survives_a_restart_with_another_task(page, tmp_path):
    with start_server(tmp_path, "frozen") as server:
        page.goto(server.url)
        expect(submit_file(page).locator("progress")).to_have_count(3)
    expect(submit_file(page)).to_contain_text("The server is not responding")
    with start_server(tmp_path, "number", port=server.host.split(":")[1]):
        expect(submit_file(page)).to_contain_text("90% interval")
        expect(page.locator("#model")).to_contain_text("numbers")


def test_page_previews_formats_that_the_browser_cannot_decode(server, page, tmp_path):
    page.goto(server.url)
    for suffix in ("tiff", "heic"):
        Image.open(IMAGE_PATH).save(tmp_path / f"photo.{suffix}")
        result = submit_file(page, tmp_path / f"photo.{suffix}")
        expect(result).to_contain_text(f"photo.{suffix}")
        expect(result.locator("img")).to_have_js_property("naturalWidth", 8)


def test_page_explains_a_dropped_directory(server, page, tmp_path):
    page.goto(server.url)
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        event = {"type": event_type, "x": 400, "y": 150, "data": data}
        session.send("Input.dispatchDragEvent", event)
    expect(page.locator("article")).to_contain_text("directory")


def test_page_resolves_a_value_to_its_interval(server, page):
    page.goto(server.url)
    result = show_mocked_prediction(page, predicted=1250.00489, low=1250.00369, high=1250.00609)
    expect(result.locator("h2")).to_have_text("1250.0049")


def test_page_explains_a_cost_based_prediction_and_fits_a_phone(server, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(server.url)
    result = show_mocked_prediction(
        page, predicted="delamination", confidence=0.2, predicted_2="good", confidence_2=0.8
    )
    expect(result).to_contain_text("miss_cost")
    assert result.locator(".probability span").first.bounding_box()["height"] < 30  # one line
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@given(st.floats(1e-3, 1e14))
def test_format_number_keeps_four_digits_without_an_exponent(value):
    text = format_number(value)
    assert "e" not in text and float(text) == pytest.approx(value, rel=5e-4)
