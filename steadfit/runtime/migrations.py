"""Versioning of stored records: format versions, migrations and field aliases."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, TypeAdapter

from .errors import SteadfitError

StoredRecord = dict[str, Any]
# A format's migrations, in order from version 1. Each one modifies a record in place, and the
# current format version is `len(migrations) + 1`.
Migrations = Sequence[Callable[[StoredRecord], None]]


def stored_as(key: str) -> Any:
    """Annotate a field whose key in stored files is `key`. Released keys never change.

    A class that loads such fields should forbid extra keys. Otherwise, a field whose alias is
    missing would silently load as its default.
    """
    return Field(alias=key)


def to_stored_record(instance: Any) -> StoredRecord:
    """Convert the dataclass `instance` to a dict with its stored keys."""
    return dict(TypeAdapter(type(instance)).dump_python(instance, by_alias=True))


def add_format_version(record: StoredRecord, migrations: Migrations) -> StoredRecord:
    """Return a copy of `record` with the current version under the key `format`."""
    return {"format": len(migrations) + 1, **record}


def apply_migrations(
    record: StoredRecord, migrations: Migrations, source_path: Path | str
) -> StoredRecord:
    """Remove the key `format` from `record`, migrate it in place and return it."""
    version = record.pop("format")
    if version not in range(1, len(migrations) + 2):
        raise SteadfitError(
            f"{source_path} has format version {version}, and this steadfit reads up to version "
            f"{len(migrations) + 1}. Upgrade steadfit."
        )
    for migrate in migrations[version - 1 :]:
        migrate(record)
    return record


def migrate_intensity_window(preprocessing: StoredRecord) -> None:
    """Convert the `black` and `white` keys of a version 1 `preprocessing` record to a window.

    Version 1 stored 0 and 65535 for both 8-bit and 16-bit data. For those levels, accept both
    depths, and reject only images that are certainly neither: those of 9 to 12 bits.
    """
    black_level, white_level = preprocessing.pop("black"), preprocessing.pop("white")
    is_high_bit_depth = (black_level, white_level) != (0, 65535)
    min_peak = black_level + (white_level - black_level) / 255 if is_high_bit_depth else 2**12
    preprocessing["scale"] = {
        "black": black_level,
        "white": white_level,
        "dimmest": min_peak,
        "deep": is_high_bit_depth,
    }
