"""Tests of the review server's access control, request validation and image routes."""

import io

from PIL import Image

from tests.support.builders import make_band_image, save_image
from tests.support.projects import linux_only
from tests.support.review import get_true_label, run_review_apply, start_review_server

pytestmark = linux_only


def fetch_image(server, path):
    _, content = server.send_request(path)
    return Image.open(io.BytesIO(content))


def test_unauthorized_and_invalid_requests_are_rejected_without_side_effects(unlabeled_project):
    valid_item = {"image": 0, "label": ["oak"]}
    with start_review_server(unlabeled_project) as server:
        assert server.url_parts.hostname == "127.0.0.1"
        for path in ("", "api/state", "images/0/small", "main.js", "wrong/api/state"):
            assert server.send_request(path, include_token=False)[0] == 403
        for headers in (
            {"Host": "example.org"},
            {"Host": f"127.0.0.1.example.org:{server.url_parts.port}"},
            {"Origin": "http://example.org"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
        ):
            assert server.send_request("api/decide", {"items": [valid_item]}, headers)[0] == 403
        for path in ("images/90/small", "images/-1/small", "images/0-0.png/full", "../api.py"):
            assert server.send_request(path)[0] in (404, 422)

        for body in (
            b"{",
            b"\xff\xfe",
            {"items": []},
            {"items": [{"image": "0", "label": ["oak"]}]},
            {"items": [{"image": 0}]},
            {"items": [valid_item, {"image": 90, "label": ["oak"]}]},
            {"items": [valid_item, {"image": 1, "label": ["oak", "elm"]}]},
            {"items": [{"image": 0, "label": ["\ud800"]}]},
            {"items": [{"image": 0, "label": ["oak"], "expected_event_number": 7}]},
        ):
            status, payload = server.send_request("api/decide", body)
            assert 400 <= status < 500 and payload["error"], body
        assert server.send_request("api/decide", b"{}", {"Content-Length": str(2**30)})[0] == 413
        assert server.send_request("api/undo", {"event_id": "none"})[0] == 409
        rename = {"old_name": "none", "new_name": "a"}
        assert server.send_request("api/label-name", rename)[0] == 400
        state = server.call_api("state")
        assert (state["labeled_count"], state["label_names"], state["last_event"]) == (0, [], None)
    assert unlabeled_project.run_command("git", "status", "--porcelain") == ""


def test_only_holdout_images_lack_a_suggestion_and_a_heatmap(unlabeled_project, photos):
    save_image(photos / "2-deep.tif", make_band_image(2, 0, size=300).astype("uint16") * 257)
    labeled_ids = [f"{index % 3}-{index}.png" for index in range(30)]
    run_review_apply(
        unlabeled_project, [(image_id, get_true_label(image_id)) for image_id in labeled_ids]
    )
    with start_review_server(unlabeled_project) as server:
        server.wait_until_idle()
        views = server.call_api("browse?status=unlabeled")["images"]
        holdout_views = [view for view in views if view["is_suggestion_hidden"]]
        assert 5 < len(holdout_views) < 30
        assert [view for view in views if not view["suggestion"]] == holdout_views
        queue = server.call_api("queue", {})
        assert all(view["is_suggestion_hidden"] == (view["reason"] == "random") for view in queue)
        assert server.send_request(f"heatmaps/{holdout_views[0]['image']}")[0] == 400

        suggested_view = next(view for view in views if not view["is_suggestion_hidden"])
        assert fetch_image(server, f"heatmaps/{suggested_view['image']}").mode == "RGBA"
        uint16_view = next(view for view in views if view["id"] == "2-deep.tif")
        preview = fetch_image(server, f"images/{uint16_view['image']}/full")
        assert (preview.format, preview.size) == ("JPEG", (300, 300))
