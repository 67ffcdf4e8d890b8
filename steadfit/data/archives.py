"""Unpacking zip and tar archives, with limits on size, file count and member paths."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from steadfit.core.io import DISK_FULL_ERRNOS
from steadfit.data.ambiguity import AmbiguousSourceError, SuggestedFix
from steadfit.runtime.errors import SteadfitError, summarize_error
from steadfit.runtime.images.decoding import IMAGE_SUFFIXES
from steadfit.runtime.images.discovery import MAX_FILES, get_suffix, is_hidden_or_system_file

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# An archive may expand to MAX_EXPANSION_RATIO times its size, or to MIN_EXPANSION_LIMIT_BYTES if
# that is larger.
MAX_EXPANSION_RATIO = 200
MIN_EXPANSION_LIMIT_BYTES = 2**30
_ZIP_ENCODINGS = ("cp437", "cp852", "cp866", "cp932", "gbk", "cp949")
# Never treated as archives, although some of these formats are zip containers.
_NON_ARCHIVE_SUFFIXES = (".npz", ".xlsx", ".xlsm", ".ods", ".docx", ".pptx", *IMAGE_SUFFIXES)
_CORRUPTION_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)


class _ArchiveMember(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


def is_archive(path: Path) -> bool:
    """Return whether `path` is a zip or tar archive, by its suffix or else by its content."""
    if not path.is_file() or get_suffix(path.name) in _NON_ARCHIVE_SUFFIXES:
        return False
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) or _is_tar(path) or zipfile.is_zipfile(path)


def check_uncompressed_size(archive: Path, size: int) -> None:
    """Raise if `size`, in bytes, exceeds the expansion limit of `archive` (a zip bomb guard)."""
    limit = max(MIN_EXPANSION_LIMIT_BYTES, MAX_EXPANSION_RATIO * archive.stat().st_size)
    if size > limit:
        raise SteadfitError(
            f"{archive} expands past the limit of {limit:,} bytes ({MAX_EXPANSION_RATIO} times "
            "its size, or 1 GiB). If you trust it, unpack it manually and use the directory."
        )


def unpack_archive(archive: Path, output_directory: Path, encoding: str = "utf-8") -> Path:
    """Extract all members of `archive` as regular files, and return `output_directory`.

    `encoding` decodes the names of a zip that declares no encoding. macOS and Linux write UTF-8.
    """
    output_directory.mkdir(parents=True)
    try:
        _write_members(archive, _iter_members(archive, encoding), output_directory)
    except UnicodeDecodeError as error:
        raise _make_encoding_error(archive, encoding, error.object) from error
    except RuntimeError as error:  # from zipfile, for encryption or an unsupported compression
        cause = "it needs a password" if "password" in str(error) else summarize_error(error)
        raise SteadfitError(
            f"Cannot unpack {archive}: {cause}. Unpack it manually and use the directory."
        ) from error
    except (*_CORRUPTION_ERRORS, KeyError, UnicodeError, OSError) as error:
        if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
            raise
        raise SteadfitError(
            f"Cannot unpack {archive}: {summarize_error(error)} Copy or download it again, "
            "or unpack it manually and use the directory."
        ) from error
    return output_directory


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path) as tar_file:
            return tar_file.next() is not None  # any file that starts with zeros is an empty tar
    except (*_CORRUPTION_ERRORS, OSError):
        return False


def _write_members(
    archive: Path, members: Iterator[_ArchiveMember], output_directory: Path
) -> None:
    total_size = 0
    for member_count, member in enumerate(members, 1):
        path = PureWindowsPath(member.name)  # splits on both slashes and backslashes
        if path.anchor or ".." in path.parts:
            raise SteadfitError(
                f"{archive} contains a path outside the output directory: {member.name}. "
                "Recreate it with relative paths that contain no '..'."
            )
        if member_count > MAX_FILES:
            raise SteadfitError(f"{archive} contains more than {MAX_FILES:,} files, the limit.")
        total_size += member.size
        check_uncompressed_size(archive, total_size)
        content = None if any(map(is_hidden_or_system_file, path.parts)) else member.open()
        if content is None:
            continue
        output_path = output_directory.joinpath(*path.parts)
        try:
            output_path.parent.mkdir(parents=True, exist_ok=True)
            with content, output_path.open("xb") as file:
                shutil.copyfileobj(content, file)
        except FileExistsError as error:
            raise SteadfitError(
                f"{archive} contains {member.name} twice. Recreate the archive."
            ) from error


def _make_encoding_error(archive: Path, encoding: str, raw_name: bytes) -> AmbiguousSourceError:
    """Return an error that suggests one encoding per distinct valid decoding of `raw_name`."""
    codecs_by_name: dict[str, str] = {}
    for codec in _ZIP_ENCODINGS:
        codecs_by_name.setdefault(raw_name.decode(codec, "replace"), codec)
    return AmbiguousSourceError(
        f"The file names in {archive} are not {encoding.upper()}, which is common in zips "
        "created on Windows. Set data.encoding, or unpack it manually and use the directory.",
        [
            SuggestedFix(f"Decode as {codec} (example: {name!r})", {"encoding": codec})
            for name, codec in codecs_by_name.items()
            if "\ufffd" not in name
        ],
    )


def _iter_members(archive: Path, encoding: str) -> Iterator[_ArchiveMember]:
    # Test for tar first: a tar whose last member is a zip also passes `is_zipfile`.
    if _is_tar(archive):
        return _iter_tar_members(archive)
    if zipfile.is_zipfile(archive) or get_suffix(archive.name) in (".zip", ".npz"):
        return _iter_zip_members(archive, encoding)
    return _iter_tar_members(archive)  # tarfile raises an error that describes the corruption


def _iter_zip_members(archive: Path, encoding: str) -> Iterator[_ArchiveMember]:
    with zipfile.ZipFile(archive, metadata_encoding=encoding) as zip_file:
        check_uncompressed_size(archive, sum(member.file_size for member in zip_file.infolist()))
        for member in zip_file.infolist():
            if not member.filename.endswith(("/", "\\")):
                open_member = partial(zip_file.open, member)
                yield _ArchiveMember(member.filename, member.file_size, open_member)


def _iter_tar_members(archive: Path) -> Iterator[_ArchiveMember]:
    with tarfile.open(archive) as tar_file:
        for member in tar_file:
            open_member = partial(tar_file.extractfile, member)
            if member.isfile():
                yield _ArchiveMember(member.name, member.size, open_member)
            elif member.islnk() or member.issym():
                # A link resolves only inside the archive, and counts with the size of its target.
                content = open_member()
                if content is None:
                    raise tarfile.TarError(f"{member.name} is a link to a directory.")
                yield _ArchiveMember(member.name, content.seek(0, 2), open_member)
