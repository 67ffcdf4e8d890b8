"""Test helpers that install a packed model's dependencies, and send requests to `serve`."""

import http.client
import json
import re
from contextlib import closing, contextmanager
from importlib import metadata

from packaging.requirements import Requirement

_MULTIPART_BOUNDARY = "a-boundary"


def resolve_distributions(requirements):
    """Return the installed distributions for `requirements` and their transitive dependencies."""
    distributions, pending_requirements = {}, list(requirements)
    while pending_requirements:
        requirement = Requirement(pending_requirements.pop())
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            distributions[distribution.name] = distribution
            pending_requirements += distribution.requires or []
    return distributions.values()


def symlink_dependencies(wheel_path, venv_directory):
    """Link only the wheel's dependencies into `venv_directory`. Return their size in bytes."""
    [site_packages] = venv_directory.glob("lib/*/site-packages")
    [wheel] = metadata.distributions(path=[str(wheel_path)])
    byte_count = 0
    for distribution in resolve_distributions(wheel.requires):
        for file in distribution.files:
            if ".." not in file.parts and file.locate().exists():
                (site_packages / file).parent.mkdir(parents=True, exist_ok=True)
                (site_packages / file).symlink_to(file.locate())
                byte_count += file.locate().stat().st_size
    return byte_count


def encode_multipart_form(*fields):
    """Return the body and headers for (filename, content) `fields`. No filename means text."""
    body = b""
    for filename, content in fields:
        disposition = 'form-data; name="images"' + (f'; filename="{filename}"' if filename else "")
        body += f"--{_MULTIPART_BOUNDARY}\r\nContent-Disposition: {disposition}\r\n\r\n".encode()
        body += content + b"\r\n"
    headers = {"Content-Type": f"multipart/form-data; boundary={_MULTIPART_BOUNDARY}"}
    return body + f"--{_MULTIPART_BOUNDARY}--\r\n".encode(), headers


class PredictionClient:
    """An HTTP client for the address that the server `process` prints on startup."""

    def __init__(self, process):
        self.process = process
        first_line = process.stdout.readline()
        match = re.search(r"http://(\S+)/", first_line)
        assert match, first_line + process.stdout.read()
        self.url, self.host = match[0], match[1]

    def open_connection(self):
        return closing(http.client.HTTPConnection(self.host, timeout=60))

    def send_request(self, body=None, headers=(), path="/predict"):
        """POST `body`, or GET if it is None. Return the status code and the parsed JSON."""
        with self.open_connection() as connection:
            connection.request("GET" if body is None else "POST", path, body, dict(headers))
            return read_json_response(connection)


def read_json_response(connection):
    """Return the status code and the parsed JSON body of the next response."""
    response = connection.getresponse()
    return response.status, json.loads(response.read())


@contextmanager
def start_prediction_server(project, *command, port=0):
    """Run `command` on `port`, yield a client, and assert that the server exits cleanly."""
    with project.start_process(*command, f"--port={port}") as process:
        try:
            yield PredictionClient(process)
        finally:
            process.terminate()
            output = process.communicate(timeout=60)[0]
    assert process.returncode == 0 and "Traceback" not in output, output
