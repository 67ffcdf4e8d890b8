"""Suggest table columns that may be suitable for data.group."""

import re
from collections.abc import Iterator

from steadfit.data.ambiguity import format_override_flags
from steadfit.data.manifest import Manifest

# Matches column names such as `patient`, `PatientID`, `lesion_id` and `serial no`.
_GROUP_COLUMN_PATTERN = re.compile(
    r"(patient|subject|person|participant|case|study|series|exam|scan|lesion|slide|specimen|animal"
    r"|individual|plant|tree|part|item|serial|batch|lot|video|clip|sequence|session|visit|site"
    r"|location|scene|group)[\W_]*(id|uid|no|nr|num|number|name|code)?",
    re.IGNORECASE,
)


def suggest_group_columns(manifest: Manifest) -> Iterator[str]:
    """Yield a note for each unused column that is named like a group id, unless groups are set."""
    if any(sample.group for sample in manifest.labeled_samples):
        return
    for column in filter(_GROUP_COLUMN_PATTERN.fullmatch, manifest.unused_columns):
        flags = format_override_flags({"group": column})
        yield (
            f"The column '{column}' may identify groups of related images. If it does, leakage "
            f"inflates the scores until you set it:\n    dvc exp run {flags}"
        )
