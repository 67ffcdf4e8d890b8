"""The file models/model.safetensors: its metadata, checksum and tensor names, without torch."""

from collections.abc import Callable, Iterable
from pathlib import Path

from safetensors import safe_open

from steadfit.core.io import write_bytes
from steadfit.runtime.checksum import embed_checksum, verify_checksum
from steadfit.runtime.errors import wrap_read_errors
from steadfit.runtime.metadata import METADATA_KEY, ModelMetadata


def write_model_file(
    path: Path, metadata: ModelMetadata, serialize: Callable[[dict[str, str]], bytes]
) -> None:
    """Write a model file with its checksum. `serialize` maps header metadata to file content."""
    write_bytes(path, embed_checksum(serialize({METADATA_KEY: metadata.to_json()})))


def read_model_metadata(path: Path) -> ModelMetadata:
    """Read the metadata from the file's header, without loading tensors or verifying them."""
    with wrap_read_errors(path):
        return ModelMetadata.from_json(_read_metadata_json(path), path)


def read_verified_model_bytes(path: Path) -> bytes:
    """Read the whole file, and verify its embedded checksum."""
    with wrap_read_errors(path):
        content = path.read_bytes()
        verify_checksum(content, _read_metadata_json(path))
    return content


def map_tensor_names(metadata: ModelMetadata, stored_names: Iterable[str]) -> dict[str, str]:
    """Map each of `stored_names` to its current name. Format version 1 had no separate head."""
    if metadata.weights_sha256:
        return {name: name for name in stored_names}
    name_map = {name: f"body.{name}" for name in stored_names}
    if not metadata.architecture.headless:  # a built-in network, whose layers are numbered
        last_layer_index = max(int(name.partition(".")[0]) for name in name_map)
        name_map[f"{last_layer_index}.weight"] = "head.weight"
        name_map[f"{last_layer_index}.bias"] = "head.bias"
    return name_map


def _read_metadata_json(path: Path) -> str:
    with safe_open(path, "numpy") as file:
        return str(file.metadata()[METADATA_KEY])
