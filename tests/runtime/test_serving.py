"""The prediction server, tested through HTTP and a browser."""

import base64
import gzip
import io
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from steadfit import Predictor
from steadfit.runtime.serving.connections import MAX_CONNECTIONS
from steadfit.runtime.serving.uploads import (
    MAX_FORM_FILES,
    MAX_PENDING_BYTES,
    MAX_PENDING_REQUESTS,
    MAX_REQUEST_BYTES,
)
from tests.support.builders import REPOSITORY_ROOT, make_band_image, save_image
from tests.support.projects import SPECIAL_CHARACTER_CLASSES, Project, linux_only
from tests.support.serving import encode_multipart_form, read_json_response, start_prediction_server

pytestmark = linux_only
MODEL_PATH = REPOSITORY_ROOT / "tests/formats/version-2/frozen.onnx"


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


IMAGES = list(map(encode_png, np.random.default_rng(0).integers(0, 256, (40, 8, 8), "u1")))


def start_server(working_directory, model_path=MODEL_PATH):
    project = Project(working_directory)
    return start_prediction_server(project, "steadfit", "serve", "--model", model_path)


def start_patched_server(working_directory, timeout_seconds):
    script = (
        "from steadfit import cli; from steadfit.runtime.serving import connections; "
        f"connections.HEADER_TIMEOUT_SECONDS = {timeout_seconds}; cli.main()"
    )
    command = "python", "-c", script, "serve", "--model", MODEL_PATH
    return start_prediction_server(Project(working_directory), *command)


def get_health_status(server):
    with server.open_connection() as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("server")) as server:
        yield server


def send_partial_request(connection, content_length, partial_body=b""):
    connection.putrequest("POST", "/predict")
    connection.putheader("Content-Length", content_length)
    connection.endheaders(partial_body)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_concurrent_requests_and_form_files_each_get_their_prediction(server):
    predictor = Predictor(MODEL_PATH)
    expected = [round(predictor.predict(image).confidence, 6) for image in IMAGES]
    assert len(set(expected)) > 30
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(server.send_request, IMAGES * 3))
    assert [prediction["confidence"] for _, prediction in responses] == expected * 3

    fields = [(f"é{index}.png", image) for index, image in enumerate(IMAGES)]
    status, predictions = server.send_request(*encode_multipart_form(*fields))
    assert status == 200 and [prediction["confidence"] for prediction in predictions] == expected
    assert predictions[7]["path"] == "é7.png"


def test_top_k_and_threshold_are_query_parameters(server):
    _, body = server.send_request(IMAGES[0], path="/predict?top_k=2&threshold=1")
    assert body["predicted"] is None and body["confidence_2"] <= body["confidence"]
    status, body = server.send_request(IMAGES[0], path="/predict?top_k=0")
    assert status == 422 and "top_k" in body["error"]
    status, body = server.send_request(IMAGES[0], path="/predict?treshold=1")
    assert status == 422 and "treshold" in body["error"]


def test_invalid_upload_returns_error_status_and_cause(server, tmp_path):
    image_path = save_image(tmp_path / "secret.png", make_band_image(0, 0))
    mixed_fields = [("a.png", IMAGES[0]), ("b.txt", b"words"), ("c.txt", b"")]
    excess_fields = [("a.png", IMAGES[0])] * (MAX_FORM_FILES + 1)
    form_body, form_headers = encode_multipart_form(("a.png", IMAGES[0]), ("b.png", IMAGES[1]))
    cases = [
        ((form_body[:-30], form_headers), 400, "closing boundary"),
        ((gzip.compress(IMAGES[0]), {"Content-Encoding": "gzip"}), 422, "gzip"),
        ((base64.encodebytes(IMAGES[0]),), 422, "base64"),
        ((b"data:image/png;base64," + base64.b64encode(IMAGES[0]),), 422, "base64"),
        ((b'{"image": "' + base64.b64encode(IMAGES[0]) + b'"}',), 422, "JSON"),
        ((b"",), 422, "not an image"),
        ((IMAGES[0][:60],), 422, "truncated"),
        ((bytes(image_path),), 422, "not an image"),
        ((f"{server.url}health".encode(),), 422, "not an image"),
        (encode_multipart_form((image_path, b"")), 422, "not an image"),
        (encode_multipart_form((None, bytes(image_path))), 422, "not a file"),
        (encode_multipart_form(*mixed_fields), 422, "b.txt"),
        (encode_multipart_form(("a.dng", IMAGES[0])), 422, "raw"),
        (encode_multipart_form(), 422, "no file"),
        ((b"words", encode_multipart_form()[1]), 400, "multipart"),
        (encode_multipart_form(*excess_fields), 400, "Too many files"),
        ((b"P4 8001 8000 ",), 413, "64,000,000 pixels"),
        ((b"P4 99999 99999 ",), 413, "64,000,000 pixels"),
    ]
    for request, expected_status, expected_message in cases:
        status, body = server.send_request(*request)
        assert status == expected_status and expected_message in body["error"], body
    assert server.send_request(IMAGES[0])[0] == 200


def test_oversized_body_is_rejected_with_or_without_content_length(server):
    with server.open_connection() as connection:
        send_partial_request(connection, MAX_REQUEST_BYTES + 1)
        assert read_json_response(connection)[0] == 413
    status, body = server.send_request(iter([bytes(2**20)] * (MAX_REQUEST_BYTES // 2**20 + 1)))
    assert status == 413 and "bytes" in body["error"]


@pytest.mark.parametrize(
    ("request_count", "body_size"), [(MAX_PENDING_REQUESTS, 0), (MAX_PENDING_BYTES // 2**24, 2**24)]
)
def test_server_returns_503_above_pending_limits_and_recovers(server, request_count, body_size):
    with ExitStack() as stack:
        connections = [
            stack.enter_context(server.open_connection()) for _ in range(request_count + 1)
        ]
        for connection in connections:
            send_partial_request(connection, body_size + 1, bytes(body_size))
        connection_by_socket = {connection.sock: connection for connection in connections}
        readable_sockets, _, _ = select.select(list(connection_by_socket), [], [], 30)
        assert readable_sockets
        assert read_json_response(connection_by_socket[readable_sockets[0]])[0] == 503
        assert server.send_request(path="/health")[0] == 200
    wait_until(lambda: server.send_request(IMAGES[0])[0] == 200)


def open_socket(server):
    host, port = server.host.split(":")
    return socket.create_connection((host, int(port)), timeout=30)


def test_idle_connections_do_not_block_health(tmp_path):
    """The header timeout is disabled, so only eviction can make room."""
    with start_patched_server(tmp_path, timeout_seconds=999) as server, ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS):
            stack.enter_context(open_socket(server))
        time.sleep(1.5)  # a connection must be idle for a second before it is evicted
        wait_until(lambda: get_health_status(server) == 200)


def test_stalled_connections_time_out_and_slow_uploads_do_not(tmp_path):
    with (
        start_patched_server(tmp_path, timeout_seconds=1) as server,
        server.open_connection() as slow_upload,
        server.open_connection() as reused,
        open_socket(server) as silent,
        open_socket(server) as half_sent,
    ):
        send_partial_request(slow_upload, len(IMAGES[0]), IMAGES[0][:10])
        reused.request("GET", "/health")
        assert read_json_response(reused)[0] == 200
        for connection in (half_sent, reused.sock):
            connection.sendall(b"GET /health HTTP/1.1\r\nHost:")
        for connection in (silent, half_sent, reused.sock):
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""
        slow_upload.send(IMAGES[0][10:])
        assert read_json_response(slow_upload)[0] == 200


def test_form_files_are_not_written_to_disk(tmp_path):
    large_image = encode_png(np.random.default_rng(0).integers(0, 256, (1200, 1200), "u1"))
    command = "prlimit", "--fsize=100000", "steadfit", "serve", "--model", MODEL_PATH
    with start_prediction_server(Project(tmp_path), *command) as server:
        assert server.send_request(*encode_multipart_form(("a.png", large_image)))[0] == 200


def test_sigterm_completes_requests_in_progress(tmp_path):
    def is_listener_closed():
        with suppress(ConnectionError), server.open_connection() as new_connection:
            new_connection.connect()
            return False
        return True

    with start_server(tmp_path) as server, server.open_connection() as connection:
        send_partial_request(connection, len(IMAGES[0]), IMAGES[0][:10])
        expected = server.send_request(IMAGES[0])
        server.process.terminate()
        wait_until(is_listener_closed)
        connection.send(IMAGES[0][10:])
        assert read_json_response(connection) == expected
        server.process.wait(60)


def test_server_binds_loopback_and_reports_port_in_use(server, tmp_path):
    assert server.host.startswith("127.0.0.1:")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = "--model", MODEL_PATH, f"--port={listener.getsockname()[1]}"
        output = Project(tmp_path).run_command("steadfit", "serve", *options, expect_failure=True)
    assert "--port" in output


def test_openapi_schema_describes_routes_and_response_fields(server):
    _, schema = server.send_request(path="/openapi.json")
    assert set(schema["paths"]) == {"/predict", "/health"}
    assert "multipart/form-data" in schema["paths"]["/predict"]["post"]["requestBody"]["content"]
    _, prediction = server.send_request(IMAGES[0])
    assert set(prediction) < set(schema["components"]["schemas"]["Answer"]["properties"])


def test_page_shows_escaped_predictions_and_error_messages(trained_project, page, tmp_path):
    image_path = save_image(tmp_path / "<i>.png", make_band_image(0, 999))
    (tmp_path / "notes.txt").write_text("words")
    with start_server(tmp_path, trained_project.root / "models/model.onnx") as server:
        page.goto(server.url)
        page.locator("input").set_input_files([image_path, tmp_path / "notes.txt"])
        expect(page.locator("article h2")).to_have_text(SPECIAL_CHARACTER_CLASSES[0])
        warning = page.locator("article .warning")
        expect(warning).to_contain_text("notes.txt: empty, or not an image")
        expect(page.locator("article progress")).to_have_count(3)
        assert page.locator("main b, main i").count() == 0
