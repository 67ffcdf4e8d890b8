"""A reproducible DVC pipeline for image classification. See docs/using-the-model.md for its API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steadfit.runtime.errors import SteadfitError

if TYPE_CHECKING:
    from steadfit.models.serialization import load_model
    from steadfit.runtime.predictor import Predictor

__version__ = "0.4.0"
__all__ = ["Predictor", "SteadfitError", "load_model"]
_MODULE_BY_LAZY_EXPORT = {
    "Predictor": "steadfit.runtime.predictor",
    "load_model": "steadfit.models.serialization",
}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that prediction never loads torch."""
    if name not in _MODULE_BY_LAZY_EXPORT:
        raise AttributeError(f"module 'steadfit' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_LAZY_EXPORT[name]), name)
