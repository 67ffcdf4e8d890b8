"""Error messages for failed weight downloads, against a mock model hub on localhost."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from steadfit.models.registry import DINOV2_SMALL
from steadfit.models.weights import WeightsSource
from steadfit.runtime.errors import SteadfitError


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.server.fails_only_on_get:
            headers = {"X-Repo-Commit": "0" * 40, "ETag": "tag", "X-Linked-Size": "9"}
            self.send_empty_response(200, headers)
        else:
            self.do_GET()

    def do_GET(self):
        self.send_empty_response(self.server.status, self.server.headers)

    def send_empty_response(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    server = HTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.headers, server.fails_only_on_get, server.sleep_durations = {}, False, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    base_url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", server.sleep_durations.append)
    for name, value in {
        "ENDPOINT": base_url,
        "HUGGINGFACE_CO_URL_TEMPLATE": base_url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    huggingface_hub.close_session()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(401, "HF_TOKEN"), (403, "HF_TOKEN"), (404, "HF_ENDPOINT"), (429, "log in"), (503, "wait")],
)
def test_http_error_reports_its_status_and_remedy(mock_hub, status, remedy):
    mock_hub.status = status
    pattern = rf"(?s)HTTP {status}.*{remedy}.*weights_folder"
    with pytest.raises(SteadfitError, match=pattern) as exc_info:
        WeightsSource().fetch_file(DINOV2_SMALL)
    assert "connect" not in str(exc_info.value)


@pytest.mark.parametrize("fails_only_on_get", [False, True])
@pytest.mark.parametrize("headers", [{"Retry-After": "300"}, {"RateLimit": '"api";r=0;t=300'}])
def test_long_retry_delay_raises_instead_of_sleeping(mock_hub, headers, fails_only_on_get):
    mock_hub.status, mock_hub.headers, mock_hub.fails_only_on_get = 429, headers, fails_only_on_get
    with pytest.raises(SteadfitError) as exc_info:
        WeightsSource().fetch_file(DINOV2_SMALL)
    assert mock_hub.sleep_durations == []
    assert "wait 5 minutes" in str(exc_info.value)


def test_retry_delay_limit_applies_to_timm_downloads(mock_hub):
    mock_hub.status, mock_hub.headers = 429, {"Retry-After": "300"}
    assert WeightsSource().fetch_file("timm/resnet18") is None
    with pytest.raises(SteadfitError, match="wait 5 minutes"):
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
