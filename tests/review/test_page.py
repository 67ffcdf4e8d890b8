"""End-to-end tests of the review page in Chromium, through its shortcuts and buttons."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.builders import write_class_directories
from tests.support.projects import linux_only
from tests.support.review import (
    CLASS_NAMES,
    export_review_labels,
    get_true_label,
    start_review_server,
)

pytestmark = linux_only

CURRENT_IMAGE_ID = ".caption .muted"
ISSUE_IMAGE_ID = ".issue-images .muted"
SELECTED_TAGS = "#label-bar > .buttons button.active"


def get_current_image_id(page):
    """Wait until the Label tab displays an image, and return its id."""
    return page.locator(CURRENT_IMAGE_ID).inner_text()


def press_keys_and_advance(page, *keys):
    """Press `keys`, wait for the next image, and return the id of the previous one."""
    image_id = get_current_image_id(page)
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator(CURRENT_IMAGE_ID)).not_to_have_text(image_id)
    return image_id


def add_label_names(page, names):
    for name in names:
        page.locator("#label-names form input").fill(name)
        page.keyboard.press("Enter")
        expect(page.locator("#label-names li input").last).to_have_value(name)
    page.keyboard.press("Escape")


def test_label_tab_records_undoes_resumes_and_trains(unlabeled_project, page):
    expected_labels = {}
    with start_review_server(unlabeled_project) as server:
        page.goto(server.url)
        add_label_names(page, ("oak", "lime", CLASS_NAMES[2]))
        assert page.locator("#label-bar b").count() == 0  # the last name contains "<b>"
        for _ in range(28):
            label = get_true_label(get_current_image_id(page))
            image_id = press_keys_and_advance(page, str(CLASS_NAMES.index(label) + 1))
            expected_labels[image_id] = get_true_label(image_id)
        expect(page.locator("#estimate")).to_contain_text("28 of 90 images are labeled. The est")

        dropped_id = press_keys_and_advance(page, "x")
        page.keyboard.press("z")
        expect(page.locator(CURRENT_IMAGE_ID)).to_have_text(dropped_id)
        page.get_by_label("Rename lime").fill("elm")
        page.keyboard.press("Enter")
        expect(page.locator("#label-bar")).to_contain_text("elm")

        server.wait_until_idle()
        page.reload()
        get_current_image_id(page)
        while not page.locator("#label-bar .primary").count():  # holdout images have no suggestion
            press_keys_and_advance(page, "s")
        page.keyboard.press("h")
        expect(page.locator(".heatmap")).to_have_js_property("naturalWidth", 64)
        suggestion = page.locator("#label-bar .primary span").inner_text().partition(" ·")[0]
        last_id = press_keys_and_advance(page, "Enter")
        expect(page.locator("#unlabeled-count")).to_have_text("61")
        server.process.kill()
    assert export_review_labels(unlabeled_project) == expected_labels | {last_id: suggestion}

    with start_review_server(unlabeled_project) as server:
        page.goto(server.url)
        expect(page.locator("#unlabeled-count")).to_have_text("61")
        get_current_image_id(page)
        page.keyboard.press("z")
        expect(page.locator(CURRENT_IMAGE_ID)).to_have_text(last_id)
        page.get_by_role("button", name="Train").click()
        expect(page.locator("#training h2")).to_contain_text("Trained", timeout=300_000)
        expect(page.locator("#log")).to_contain_text("Applied 28 decisions")
        expect(page.locator("#comparison")).not_to_be_empty()
    assert export_review_labels(unlabeled_project) == expected_labels


def test_check_tab_fixes_labels_and_browse_tab_filters_and_drops(unlabeled_project, page, tmp_path):
    pets = write_class_directories(tmp_path / "pets", images_per_class=30, size=48, channels=3)
    for name in ("0-0.png", "0-1.png"):
        (pets / "cat" / name).rename(pets / "dog" / name)
    shutil.copyfile(pets / "dog/1-0.png", pets / "cat/copy.png")
    unlabeled_project.set_params(data={"source": str(pets)})
    with start_review_server(unlabeled_project) as server:
        server.wait_until_idle()
        page.goto(server.url)
        expect(page.locator(".caption")).to_contain_text("Exact duplicates with different labels")
        expect(page.locator(".issue-images figure")).to_have_count(2)
        page.keyboard.press("2")
        expect(page.locator(".caption")).to_contain_text("Possible label error")
        relabeled_id = page.locator(ISSUE_IMAGE_ID).inner_text().rpartition(" ")[2]
        page.keyboard.press("f")
        expect(page.locator("#viewer img")).to_have_js_property("naturalWidth", 48)
        page.keyboard.press("Escape")
        page.keyboard.press("Enter")
        expect(page.locator(ISSUE_IMAGE_ID)).not_to_contain_text(relabeled_id)
        confirmed_id = page.locator(ISSUE_IMAGE_ID).inner_text().rpartition(" ")[2]
        page.keyboard.press("k")
        expect(page.locator("#estimate")).to_contain_text("On the original labels")
        assert {confirmed_id, relabeled_id} == {"dog/0-0.png", "dog/0-1.png"}

        server.wait_until_idle()
        page.get_by_role("link", name="Browse").click()
        page.get_by_role("button", name="Confusion matrix").click()
        page.get_by_title("labeled dog, predicted cat").click()
        tiles = page.locator(".grid figure")
        expect(tiles).to_have_count(1)
        expect(tiles).to_have_attribute("title", confirmed_id)
        tiles.click()
        page.keyboard.press("m")
        expect(tiles).to_have_count(61)
        nearest_ids = [tiles.nth(index).get_attribute("title") for index in range(3)]
        assert nearest_ids[0] == confirmed_id
        tiles.nth(0).click()
        tiles.nth(2).click(modifiers=["Shift"])
        page.keyboard.press("x")
        expect(page.locator(".grid .dropped")).to_have_count(3)
        page.locator('figure[title="cat/copy.png"]').click()
        page.keyboard.press("m")
        for index in (0, 1):
            expect(tiles.nth(index)).to_have_attribute("title", re.compile(r"copy|1-0\."))

    labels = {f"{path.parent.name}/{path.name}": path.parent.name for path in pets.glob("*/*")}
    labels |= {"cat/copy.png": "dog", relabeled_id: "cat"}
    assert export_review_labels(unlabeled_project) == {
        image_id: label for image_id, label in labels.items() if image_id not in nearest_ids
    }


@pytest.mark.parametrize(
    ("task", "keys", "label"),
    [("tags", ["2", "1", "Enter"], "big;red"), ("number", ["1", ",", "5", "Enter"], "1.5")],
)
def test_label_tab_records_tags_and_numbers(unlabeled_project, page, task, keys, label):
    unlabeled_project.set_params(data={"task": task})
    with start_review_server(unlabeled_project) as server:
        page.goto(server.url)
        if task == "tags":
            add_label_names(page, ("red", "big"))
        expected_labels = {press_keys_and_advance(page, *keys): label}
        for _ in range(7):
            digit = str(int(get_current_image_id(page)[0]) % 2 + 1)
            for _ in range(page.locator(SELECTED_TAGS).count()):
                page.locator(SELECTED_TAGS).first.click()
            image_id = press_keys_and_advance(page, digit, "Enter")
            expected_labels[image_id] = {"1": "red", "2": "big"}[digit] if task == "tags" else digit
        expect(page.locator("#unlabeled-count")).to_have_text("82")
        server.wait_until_idle()
        assert any(view["suggestion"] for view in server.call_api("queue", {}))
    assert export_review_labels(unlabeled_project) == expected_labels
