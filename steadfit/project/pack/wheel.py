"""A reproducible wheel writer: the bytes depend only on the content."""

import base64
import hashlib
import re
import zipfile
from dataclasses import dataclass
from typing import IO

WHEEL_GENERATOR_HEADER = "Generator: steadfit"
_WHEEL_FILE_CONTENT = (
    f"Wheel-Version: 1.0\n{WHEEL_GENERATOR_HEADER}\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
)
_ZIP_SYSTEM_UNIX = 3
_ZIP_REGULAR_FILE_ATTRIBUTES = 0o100644 << 16


@dataclass(frozen=True)
class Wheel:
    """A pure-Python wheel with one console script, which has the wheel's `name`."""

    name: str
    version: str
    summary: str
    description: str  # in Markdown
    requires_python: str
    requirements: list[str]
    entry_point: str  # module:function
    files: dict[str, bytes]  # the content by archive path

    @property
    def file_name(self) -> str:
        return f"{self._stem}-py3-none-any.whl"

    @property
    def _stem(self) -> str:
        return f"{re.sub(r'[-_]+', '_', self.name).lower()}-{self.version}"

    def write(self, file: IO[bytes]) -> None:
        """Write an uncompressed archive: deflate saves little on weights, and varies by zlib."""
        with zipfile.ZipFile(file, "w") as archive:
            for path, content in self._build_entries().items():
                entry = zipfile.ZipInfo(path)  # its timestamp defaults to 1980
                entry.create_system = _ZIP_SYSTEM_UNIX
                entry.external_attr = _ZIP_REGULAR_FILE_ATTRIBUTES
                archive.writestr(entry, content)

    def _build_entries(self) -> dict[str, bytes]:
        dist_info = f"{self._stem}.dist-info"
        entry_points = f"[console_scripts]\n{self.name} = {self.entry_point}\n"
        entries = dict(sorted(self.files.items())) | {
            f"{dist_info}/METADATA": self._format_metadata().encode(),
            f"{dist_info}/WHEEL": _WHEEL_FILE_CONTENT.encode(),
            f"{dist_info}/entry_points.txt": entry_points.encode(),
        }
        record_lines = [
            f"{path},{_compute_record_hash(content)},{len(content)}\n"
            for path, content in entries.items()
        ]
        record_lines.append(f"{dist_info}/RECORD,,\n")
        return entries | {f"{dist_info}/RECORD": "".join(record_lines).encode()}

    def _format_metadata(self) -> str:
        lines = [
            "Metadata-Version: 2.1",
            f"Name: {self.name}",
            f"Version: {self.version}",
            f"Summary: {self.summary}",
            f"Requires-Python: {self.requires_python}",
            *(f"Requires-Dist: {requirement}" for requirement in self.requirements),
            "Description-Content-Type: text/markdown",
        ]
        return "\n".join([*lines, "", self.description])


def _compute_record_hash(content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={digest.decode().rstrip('=')}"
