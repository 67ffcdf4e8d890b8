"""A SHA-256 checksum embedded in a safetensors or ONNX file, covering all its other bytes."""

import hashlib
import json
import re

# Serialized metadata contains this placeholder, and `embed_checksum` replaces its zeros.
CHECKSUM_PLACEHOLDER = f"steadfit-sha256:{'0' * 64}"
_CHECKSUM_PATTERN = re.compile(rb"steadfit-sha256:([0-9a-f]{64})")


def embed_checksum(content: bytes) -> bytes:
    """Return the model file `content` with its checksum written into the placeholder."""
    start, end = _find_checksum_span(content)
    return b"".join((content[:start], _compute_checksum(content), memoryview(content)[end:]))


def verify_checksum(content: bytes, metadata_json: str) -> None:
    """Raise ValueError unless the model file `content` matches its embedded checksum."""
    if "checksum" not in json.loads(metadata_json):  # format version 1 has no checksum
        return
    start, end = _find_checksum_span(content)
    if content[start:end] != _compute_checksum(content):
        raise ValueError("its content does not match its embedded checksum")


def _find_checksum_span(content: bytes) -> tuple[int, int]:
    if not (match := _CHECKSUM_PATTERN.search(content)):
        raise ValueError("its embedded checksum is missing")
    return match.span(1)


def _compute_checksum(content: bytes) -> bytes:
    start, end = _find_checksum_span(content)
    view = memoryview(content)
    digest = hashlib.sha256(view[:start])
    digest.update(view[end:])
    return digest.hexdigest().encode()
