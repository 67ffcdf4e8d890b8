"""outcomes.json: a run's per-image predictions, read by `steadfit compare` and `steadfit runs`."""

import base64
import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from steadfit.core.io import write_json
from steadfit.core.params import OPTIMIZATION_KEYS
from steadfit.runtime.errors import wrap_read_errors
from steadfit.runtime.migrations import StoredRecord, add_format_version, apply_migrations

# For private data, the file in git omits `splits`, and the complete one is only in DVC's cache.
GIT_OUTCOMES_PATH = "metrics/outcomes.json"
CACHED_OUTCOMES_PATH = "reports/outcomes.json"
# The stored key of each RunPredictions field whose name differs from it.
_STORED_KEYS = {"selection_split": "choose_on", "selection_metrics": "ranking"}

# Arrays with one row per image: `key` (the content hash), `label`, `predicted` and, if any group
# contains several distinct images, `group`.
PredictionColumns = dict[str, np.ndarray]


@dataclass(frozen=True)
class RunPredictions:
    """One run's labels and predictions by split, with the params that produced them."""

    classes: tuple[str, ...]
    params: dict[str, Any]  # resolved, with dotted keys
    environment: dict[str, Any]
    splits: dict[str, PredictionColumns] | None
    task: str = "class"
    miss_cost: dict[str, float] = field(default_factory=dict)
    selection_split: str | None = "val"  # the split used for model selection
    # The score on `selection_split`, and the cost if there is one.
    selection_metrics: dict[str, float] = field(default_factory=dict)

    def has_split(self, split_name: str) -> bool:
        return split_name in (self.splits or {})

    def get_columns(self, split_name: str) -> PredictionColumns:
        return (self.splits or {})[split_name]

    def save(self, path: Path) -> None:
        record = {_STORED_KEYS.get(name, name): value for name, value in vars(self).items()}
        if self.splits is not None:
            record["splits"] = {
                split_name: {name: _encode_column(column) for name, column in columns.items()}
                for split_name, columns in self.splits.items()
            }
        # This is a DVC metrics file. The list hides the record from DVC's metric tables.
        write_json(path, {"outcomes": [add_format_version(record, _MIGRATIONS)]})

    @classmethod
    def from_json(cls, content: bytes, source_name: str) -> "RunPredictions":
        """Parse `content` in any released format version. Errors name `source_name`."""
        with wrap_read_errors(Path(source_name)):
            record = apply_migrations(json.loads(content)["outcomes"][0], _MIGRATIONS, source_name)
            record["classes"] = tuple(record["classes"])
            if record["splits"] is not None:
                record["splits"] = {
                    split_name: {name: _decode_column(text) for name, text in columns.items()}
                    for split_name, columns in record["splits"].items()
                }
            for field_name, stored_key in _STORED_KEYS.items():
                if stored_key in record:
                    record[field_name] = record.pop(stored_key)
            return cls(**record)


def _encode_column(column: np.ndarray) -> str:
    """Encode `column` as `DTYPE[xWIDTH] DATA`, where DATA is zlib-compressed and in base64."""
    import imagecodecs  # its zlib version is pinned; the system zlib's output varies by platform

    if column.dtype.kind == "i":  # class or group indices, which fit in a smaller type
        column = column.astype(np.min_scalar_type(column.max(initial=0)))
    header = "x".join([column.dtype.str, *map(str, column.shape[1:])])
    return f"{header} {base64.b64encode(imagecodecs.zlib_encode(column.tobytes())).decode()}"


def _decode_column(text: str) -> np.ndarray:
    header, payload = text.split(" ")
    dtype, *row_shape = header.split("x")
    values = np.frombuffer(zlib.decompress(base64.b64decode(payload)), dtype)
    return values.reshape(-1, *map(int, row_shape))


def _migrate_from_version_1(record: StoredRecord) -> None:
    record["task"] = "class"


def _migrate_from_version_2(record: StoredRecord) -> None:
    # Version 2 stored crossval only if it was the selection split.
    split_names = [name for name in ("crossval", "val") if name in record["splits"]]
    record["choose_on"] = split_names[0] if split_names else None
    # It also stored the gradient-training params of runs that took no gradient steps.
    if record["params"].get("epochs") == 0:
        unused_keys = {"augment", "init", "backbone_lr", "compile", "cuda_graph"}
        unused_keys.update(OPTIMIZATION_KEYS)
        record["params"] = {
            key: value
            for key, value in record["params"].items()
            if key.partition(".")[0] not in unused_keys
        }


_MIGRATIONS = (_migrate_from_version_1, _migrate_from_version_2)
