"""The input that every source reader receives."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadfit.core.params import DataParams
from steadfit.data.manifest import Omissions
from steadfit.data.source_files import SourceFiles

MAX_PREVIEW_IMAGES = 3  # image files that are tolerated next to arrays or pixel tables


class Memo(dict[Hashable, Any]):
    """Caches expensive results across the dry runs of suggested fixes."""

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self:
            self[key] = compute()
        result: T = self[key]
        return result


@dataclass(frozen=True)
class SourceContext:
    """The files of a source after data.exclude, and the params to read them with."""

    files: SourceFiles
    params: DataParams
    temp_directory: Path  # exists until the source is closed
    memo: Memo

    def get_path(self, file: str) -> Path:
        """Return the filesystem path of `file`, which is relative to the source's root."""
        return self.files.root / file

    def get_skipped_files(self, used_files: Collection[str]) -> Omissions:
        """Return the omissions of a reader that reads only `used_files`, and no image files."""
        used_files = set(used_files)
        all_files = (*self.files.images, *self.files.other_files)
        unread_files = tuple(file for file in all_files if file not in used_files)
        return Omissions(unread_files, tuple(self.files.excluded_files))
