"""Load tests of `steadfit serve`. The clients share the CPU with the server."""

import asyncio
import itertools
import json
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.harness import (
    ROOT,
    print_table,
)
from steadfit import Predictor
from steadfit.runtime.images.discovery import partition_image_files, walk_files

CLIENT_COUNTS = (1, 8, 64)
IMAGE_COUNT = 200


class Response(NamedTuple):
    body_index: int  # which request body was sent
    status: int
    content: Any  # the parsed JSON
    seconds: float


def compare_servers(project: Path, images: Path, seconds: float = 6) -> None:
    """Compare `steadfit serve` with plain `def` and `async def` handlers, on a classifier."""
    bodies, model_directory = _read_request_bodies(images), project.resolve() / "models"
    rows = []
    for server in ("steadfit serve", "def", "async def"):
        with _start_server(server, model_directory) as (process, port):
            _generate_load(port, bodies, client_count=8, seconds=1)  # warmup
            for client_count in CLIENT_COUNTS:
                start_time = time.perf_counter()
                responses = _generate_load(port, bodies, client_count, seconds=seconds)
                throughput = len(responses) / (time.perf_counter() - start_time)
                assert {response.status for response in responses} == {200}
                latencies_ms = [1000 * response.seconds for response in responses]
                cells = [f"{value:.1f}" for value in np.percentile(latencies_ms, [50, 99])]
                memory_mb = f"{process.memory_info().rss / 1e6:.0f}"
                rows.append([server, client_count, f"{throughput:.1f}", *cells, memory_mb])
    print_table(["", "clients", "requests per second", "p50 ms", "p99 ms", "MB"], rows)


def run_soak_test(project: Path, images: Path, requests: int = 10_000) -> None:
    """Send requests from 64 clients, every tenth invalid, and check responses against predict."""
    valid_bodies, model_directory = _read_request_bodies(images), project.resolve() / "models"
    truncated_body = valid_bodies[0][: len(valid_bodies[0]) // 2]
    invalid_bodies = itertools.cycle([b"", b"no image", truncated_body])
    bodies = [
        next(invalid_bodies) if index % 10 == 0 else body for index, body in enumerate(valid_bodies)
    ]
    predictions = list(Predictor(model_directory / "model.onnx").predict_many(bodies))

    def is_correct(response: Response) -> bool:
        expected = predictions[response.body_index]
        if response.status != 200:
            return response.status == 422 and expected.reason in response.content["error"]
        is_same_label = response.content["predicted"] == expected.label
        return is_same_label and abs(response.content["confidence"] - expected.confidence) < 1e-5

    rows, responses = [], []
    with _start_server("steadfit serve", model_directory) as (process, port):
        for _ in range(5):
            responses += _generate_load(port, bodies, client_count=64, request_count=requests // 5)
            error_count = sum(response.status != 200 for response in responses)
            memory_mb = f"{process.memory_info().rss / 1e6:.0f}"
            rows.append([len(responses), error_count, sum(map(is_correct, responses)), memory_mb])
    print_table(["responses", "errors", "matching predict", "MB"], rows)


def _read_request_bodies(directory: Path) -> list[bytes]:
    names, _ = partition_image_files(directory, walk_files(directory))
    sampled_names = np.random.default_rng(2027).choice(names, IMAGE_COUNT, replace=False)
    return [(directory / name).read_bytes() for name in sampled_names]


@contextmanager
def _start_server(server: str, model_directory: Path) -> Iterator[tuple[psutil.Process, int]]:
    """Start `server` on a free loopback port, and yield its process and port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["benchmarks.plain_server", model_directory, str(port), server]
    if server == "steadfit serve":
        command = ["steadfit", "serve", "--model", model_directory / "model.onnx", f"--port={port}"]
    with psutil.Popen([sys.executable, "-m", *command], cwd=ROOT) as process:
        try:
            while process.poll() is None and not _is_listening(port):
                time.sleep(0.1)
            yield process, port
        finally:
            process.terminate()


def _is_listening(port: int) -> bool:
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def _generate_load(
    port: int,
    bodies: Sequence[bytes],
    client_count: int,
    seconds: float = 3600,
    request_count: int = 10**9,
) -> list[Response]:
    """Run closed-loop clients on persistent connections, for `seconds` or `request_count`."""
    request_indices, responses = iter(range(request_count)), []
    deadline = time.perf_counter() + seconds

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request_index in request_indices:
            start_time, body_index = time.perf_counter(), request_index % len(bodies)
            if start_time > deadline:
                break
            status, content = await _post_image(reader, writer, bodies[body_index])
            latency = time.perf_counter() - start_time
            responses.append(Response(body_index, status, content, latency))
        writer.close()

    async def run_clients() -> None:
        await asyncio.gather(*(run_client() for _ in range(client_count)))

    asyncio.run(run_clients())
    return responses


async def _post_image(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, body: bytes
) -> tuple[int, Any]:
    """POST `body` as raw HTTP, since a client library would use more CPU than a small model."""
    head = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/octet-stream\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    headers = await reader.readuntil(b"\r\n\r\n")
    length = int(headers.partition(b"content-length:")[2].split()[0])
    return int(headers.split()[1]), json.loads(await reader.readexactly(length))
