"""Helpers that run `steadfit review` through its command line and its HTTP API."""

import csv
import http.client
import io
import json
import re
import signal
import subprocess
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

CLASS_NAMES = ("oak", "elm", "=<b>ash")


def get_true_label(image_id):
    """Return the class whose index is the first character of the file name in `image_id`."""
    return CLASS_NAMES[int(image_id.rpartition("/")[2][0])]


def run_review_apply(project, rows, header=("id", "label"), **options):
    """Write `rows` as CSV, run `steadfit review --apply` on the file, and return the output."""
    path = project.root.with_name("table.csv")
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return project.run_command("steadfit", "review", "--apply", path, **options)


def get_next_unlabeled_rows(project, count):
    """Run `steadfit review --next count`, and return its CSV rows as dicts."""
    command = "steadfit", "review", "--next", str(count)
    output = subprocess.check_output(command, cwd=project.root, env=project.environment, text=True)
    return list(csv.DictReader(io.StringIO(output)))


def export_review_labels(project):
    """Run `steadfit review --export`, and return the label of each labeled image, by id."""
    path = project.root.with_name("exported.csv")
    project.run_command("steadfit", "review", "--export", path)
    with path.open(encoding="utf-8") as file:
        rows = csv.DictReader(file)
        return {row["file"]: row["label"].removeprefix("'") for row in rows if row["label"]}


class ReviewClient:
    """An HTTP client for the URL that the server `process` prints."""

    def __init__(self, process):
        self.process = process
        output = ""
        while not (match := re.search(r"http://\S+", output)):
            line = process.stdout.readline()
            assert line, output
            output += line
        self.url = match[0]
        self.url_parts = urlsplit(self.url)

    def send_request(self, path, body=None, headers=(), include_token=True):
        """GET `path`, or POST `body` to it. Return the status, and the parsed JSON or the bytes."""
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **dict(headers)}
        prefix = self.url_parts.path if include_token else "/"
        with closing(http.client.HTTPConnection(self.url_parts.netloc, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", prefix + path, content, headers)
            response = connection.getresponse()
            payload = response.read()
        is_json = response.getheader("Content-Type") == "application/json"
        return response.status, json.loads(payload) if is_json else payload

    def call_api(self, path, body=None):
        """Request `api/path`, assert HTTP 200, and return the parsed JSON."""
        status, payload = self.send_request(f"api/{path}", body)
        assert status == 200, payload
        return payload

    def wait_until_idle(self):
        """Poll until the probe is fitted on all features and labels, and return the state."""
        for _ in range(1200):
            state = self.call_api("state")
            if not state["is_fitting"]:
                return state
            time.sleep(0.05)
        raise AssertionError(state)


@contextmanager
def start_review_server(project, command=("steadfit", "review", "--no-open")):
    """Yield a client for a new server. On exit, send SIGINT and assert there is no traceback."""
    with project.start_process(*command) as process:
        try:
            yield ReviewClient(process)
        finally:
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=60)[0]
    assert "Traceback" not in output, output
