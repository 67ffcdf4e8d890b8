"""The user-facing exception, with helpers that format and report its messages."""

import io
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class SteadfitError(Exception):
    """An error that the user can fix. The message names the key or file, and the fix."""


def format_list(lines: Sequence[str], limit: int | None = 20) -> str:
    """Format the first `limit` of `lines` as an indented list, to append to a message."""
    visible_lines = list(lines[:limit])
    if len(visible_lines) < len(lines):
        visible_lines.append(f"... and {len(lines) - len(visible_lines):,} more")
    return "".join(f"\n  {line}" for line in visible_lines)


def format_sample(names: Sequence[str]) -> str:
    """Join the first three `names` with commas, adding an ellipsis if there are more."""
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def pluralize(count: int, noun: str) -> str:
    """Format `count` with `noun`, as in `1 image` or `1,200 images`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type name if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def handle_cli_errors(hint: str = "") -> Iterator[None]:
    """Convert user errors and interrupts to a message and a non-zero exit code.

    `hint` is printed after an error's message.
    """
    # The default SIGTERM handler skips `finally` blocks, which would leave temporary files behind.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    # Flush redirected output by line, and escape class names that its encoding cannot represent.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        yield
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to resume.", file=sys.stderr)
        sys.exit(130)
    except (SteadfitError, OSError) as error:
        sys.exit(f"error: {error}\n{hint}".rstrip())


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert a failure to read the stage output `path` to an error that says how to rebuild it."""
    try:
        yield
    except FileNotFoundError as error:
        raise SteadfitError(f"{path} is missing. Run `dvc repro` to build it.") from error
    except SteadfitError:
        raise
    except Exception as error:  # each format's parser raises different exception types
        raise SteadfitError(
            f"{path} is corrupt ({summarize_error(error)}). Delete it, then in its project run "
            "`steadfit repair && dvc repro`, as the copy in DVC's cache may be corrupt too."
        ) from error
