"""`steadfit repair`: remove corrupt entries from DVC's cache, which DVC restores unchecked."""

from pathlib import Path

from steadfit.core.io import compute_file_digest
from steadfit.core.progress import tqdm
from steadfit.project.repository import get_dvc_cache_directory


def repair_dvc_cache(root: Path) -> str:
    """Move each entry whose MD5 differs from its name to damaged/. Return a summary to print."""
    cache_directory = get_dvc_cache_directory(root)
    entries = sorted(cache_directory.glob("files/md5/??/*"))
    progress = tqdm(entries, unit=" files", disable=None, leave=False)
    corrupt_entries = [entry for entry in progress if _is_corrupt(entry)]
    if not corrupt_entries:
        return f"All {len(entries):,} files in DVC's cache are intact."

    quarantine_directory = cache_directory / "damaged"
    quarantine_directory.mkdir(exist_ok=True)
    for entry in corrupt_entries:
        entry.replace(quarantine_directory / _get_object_id(entry))
    return (
        f"{len(corrupt_entries):,} of {len(entries):,} files were corrupt, and were moved to "
        f"{quarantine_directory}. `dvc repro` rebuilds results; `steadfit add` or `dvc pull` "
        "restores images."
    )


def _get_object_id(entry: Path) -> str:
    """Join the two parts of the MD5: DVC uses its first two digits as the directory name."""
    return entry.parent.name + entry.name


def _is_corrupt(entry: Path) -> bool:
    if entry.name.endswith(".tmp"):  # DVC is still writing it
        return False
    return compute_file_digest(entry, "md5") != _get_object_id(entry).removesuffix(".dir")
