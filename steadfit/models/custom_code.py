"""Import functions from custom/, and report their exceptions as user errors."""

import importlib
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steadfit.models.registry import is_custom
from steadfit.runtime.errors import SteadfitError, summarize_error

# Maps a substring of a torch error message to its remedy.
_HINTS = {
    "out of memory": "Lower batch_size, or set in_memory=false.",
    "can't allocate memory": "Lower batch_size or data.image_size.",
    "more than 1 value per channel": "BatchNorm needs two images per process: raise batch_size.",
    "deterministic implementation": "That layer is not deterministic here; try device=cpu.",
}


def import_custom_function(reference: str | None) -> Callable[..., Any] | None:
    """Import `reference` if it has the format `custom.module:function`, else return None.

    Importing runs code, so `reference` must come from params, never from a model file.
    """
    if not (reference and is_custom(reference)):
        return None
    module_name, function_name = reference.split(":")
    with wrap_user_errors(reference):
        function: Callable[..., Any] = getattr(importlib.import_module(module_name), function_name)
    return function


@contextmanager
def wrap_user_errors(name: str, advice: str = "") -> Iterator[None]:
    """Re-raise an exception from `name`, code that the user wrote or selected, as SteadfitError."""
    try:
        yield
    except (SteadfitError, OSError):
        raise
    except Exception as error:
        for substring, hint in _HINTS.items():
            if substring in str(error):
                advice += f"\n{hint}"
        raise SteadfitError(
            f"{name} failed{_format_custom_location(error)}: {type(error).__name__}: "
            f"{summarize_error(error)}{advice}"
        ) from error


def _format_custom_location(error: Exception) -> str:
    """Return " at FILE:LINE" for the innermost traceback frame under custom/, or "" if none."""
    custom_directory = Path("custom").resolve()
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_relative_to(custom_directory):
            return f" at {path.relative_to(custom_directory.parent)}:{frame.lineno}"
    return ""
