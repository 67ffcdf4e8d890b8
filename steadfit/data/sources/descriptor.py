"""Dataset descriptors: YAML files that specify a dataset to download, verify and cache."""

import gzip
import hashlib
import os
import shutil
import subprocess
import urllib.parse
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import Field

from steadfit.core.io import create_temp_directory, write_bytes
from steadfit.core.params import DataParams
from steadfit.core.schema import Record
from steadfit.data import archives
from steadfit.data.labels.cleaning import apply_class_names, map_codes_to_names
from steadfit.data.manifest import Manifest
from steadfit.runtime.errors import SteadfitError, format_list

FileName = Annotated[str, Field(pattern=r"^\w[\w.+ -]*$")]
Checksum = Annotated[str, Field(pattern=r"^(md5:[0-9a-fA-F]{32}|sha256:[0-9a-fA-F]{64})$")]


class DebianPackage(Record):
    """A Debian package that installs the dataset's files in the directory `folder`."""

    package: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.+-]+$")]
    folder: Annotated[str, Field(pattern=r"^(/\w[\w.-]*)+$")]


class DatasetDescriptor(Record):
    """The mirrors, checksums and classes of a dataset. docs/data.md describes the keys."""

    name: FileName
    credit: str = ""
    public: bool = False  # the labels are public, so they may be committed to git
    mirrors: tuple[Annotated[str, Field(pattern=r"^https?://")], ...]
    files: Annotated[dict[FileName, Checksum], Field(min_length=1)]
    checksums_of: Literal["files", "gunzipped"] = "files"
    debian: DebianPackage | None = None
    classes: tuple[str, ...] = ()
    safe_augmentations: tuple[Literal["flip"], ...] = ()


def get_cache_directory() -> Path:
    """Return the per-user download cache, which all clones and queued experiments use."""
    return Path(os.environ.get("STEADFIT_CACHE") or platformdirs.user_cache_dir("steadfit"))


def fetch_and_unpack_dataset(
    descriptor: DatasetDescriptor, temp_directory: Path, encoding: str
) -> Path:
    """Return a new directory in `temp_directory` with all files of the dataset, unpacked."""
    output_directory = temp_directory / "described"
    output_directory.mkdir()
    for file in fetch_descriptor_files(descriptor):
        if archives.is_archive(file):
            archive_directory = archives.unpack_archive(file, temp_directory / file.name, encoding)
            for entry in archive_directory.iterdir():
                entry.rename(output_directory / entry.name)
        else:
            # Copy, because creating a symlink needs privileges on Windows.
            shutil.copyfile(file, output_directory / file.name)
    return output_directory


def fetch_descriptor_files(descriptor: DatasetDescriptor) -> list[Path]:
    """Return a verified local path for each file. Download missing ones from Debian or a mirror."""
    cache_directory = get_cache_directory() / descriptor.name
    paths = {name: _find_local_file(descriptor, name, cache_directory) for name in descriptor.files}
    failures: list[str] = []
    if not all(paths.values()) and descriptor.debian and shutil.which("apt-get"):
        failures += _download_from_debian(descriptor.debian, list(paths), cache_directory)
        paths = {name: _find_local_file(descriptor, name, cache_directory) for name in paths}
    return [
        path or _download_from_mirrors(descriptor, cache_directory / name, failures)
        for name, path in paths.items()
    ]


def apply_descriptor(
    manifest: Manifest, descriptor: DatasetDescriptor, params: DataParams
) -> Manifest:
    """Copy the descriptor's settings to `manifest`, and map labels 0, 1, ... to its `classes`.

    If all labels are already in `classes`, they are not mapped.
    """
    manifest = replace(
        manifest, safe_augmentations=descriptor.safe_augmentations, is_public=descriptor.public
    )
    if not descriptor.classes or params.class_names:
        return manifest
    label_values = {value for sample in manifest.labeled_samples for value in sample.label_values}
    name_mapping = {name: name for name in descriptor.classes}
    if not label_values <= name_mapping.keys():
        non_numeric_names = {name: name for name in name_mapping if not name.isdecimal()}
        name_mapping = map_codes_to_names(descriptor.classes) | non_numeric_names
    manifest = apply_class_names(
        manifest, name_mapping, f"`classes` in {params.source}", params.task
    )
    return replace(manifest, class_order=descriptor.classes)


def _find_local_file(
    descriptor: DatasetDescriptor, name: str, cache_directory: Path
) -> Path | None:
    """Return an intact copy of the file from the cache or the installed Debian package."""
    directories = [cache_directory]
    if descriptor.debian:
        directories.append(Path(descriptor.debian.folder))
    for directory in directories:
        if _has_valid_checksum(descriptor, directory / name):
            return directory / name
    return None


def _has_valid_checksum(descriptor: DatasetDescriptor, path: Path) -> bool:
    algorithm, expected_digest = descriptor.files[path.name].lower().split(":")
    try:
        with gzip.open(path) if descriptor.checksums_of == "gunzipped" else path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest() == expected_digest
    except (OSError, EOFError, zlib.error):
        return False


def _download_from_debian(
    debian: DebianPackage, file_names: list[str], cache_directory: Path
) -> list[str]:
    """Extract `file_names` from the package into the cache without root. Return any failures."""
    print(f"Downloading the Debian package {debian.package}")
    with create_temp_directory() as temp_directory:
        (temp_directory / "lists/partial").mkdir(parents=True)
        apt_command = [
            "apt-get",
            "-qq",
            f"-oDir::State::Lists={temp_directory}/lists",
            f"-oDir::Cache={temp_directory}",
        ]

        def run_command(*command: str | Path) -> None:
            subprocess.run(
                command, cwd=temp_directory, check=True, capture_output=True, timeout=600
            )

        try:
            run_command(*apt_command, "update")
            run_command(*apt_command, "download", debian.package)
            run_command("dpkg-deb", "--extract", *temp_directory.glob("*.deb"), "files")
            data_directory = temp_directory / f"files{debian.folder}"
            for name in file_names:
                write_bytes(cache_directory / name, (data_directory / name).read_bytes())
        except (subprocess.SubprocessError, OSError):
            return [f"apt-get could not download {debian.package}"]
    return []


def _download_from_mirrors(
    descriptor: DatasetDescriptor, output_path: Path, failures: list[str]
) -> Path:
    """Try each mirror until the checksum matches. Append each failed attempt to `failures`."""
    # A slow import, and most runs download nothing.
    from steadfit.data.sources.download import DownloadError, download_file

    if output_path.exists():
        output_path.unlink()
        failures.append(f"{output_path}: corrupt (wrong checksum)")
    for mirror in descriptor.mirrors:
        url = f"{mirror.rstrip('/')}/{urllib.parse.quote(output_path.name)}"
        try:
            download_file(url, output_path)
        except DownloadError as error:
            failures.append(f"{url}: {error}")
            continue
        if _has_valid_checksum(descriptor, output_path):
            return output_path
        output_path.unlink()
        failures.append(f"{url}: wrong checksum")

    remedies = ["connect to the network and run the command again"]
    if descriptor.debian:
        remedies.append(f"sudo apt-get install {descriptor.debian.package}")
    remedies.append(f"copy {', '.join(descriptor.files)} into {output_path.parent}")
    remedies.append("set data.source to a directory of images")
    raise SteadfitError(
        f"Cannot download {descriptor.name}:{format_list(failures)}\n"
        f"Possible fixes:{format_list(remedies)}"
    )
