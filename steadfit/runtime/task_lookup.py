"""The lookup that every registry of per-task classes shares."""

from collections.abc import Mapping

from .errors import SteadfitError


def get_task_entry[Entry](registry: Mapping[str, Entry], task_name: str) -> Entry:
    """Return `registry[task_name]`. Raise for an unknown name, as a newer release may store."""
    if task_name not in registry:
        raise SteadfitError(
            f"Unknown task {task_name!r}: this release supports {', '.join(registry)}. If a newer "
            "release wrote the model or data, upgrade steadfit."
        )
    return registry[task_name]
