"""Plot output: reproducible PNG figures in one style, and CSV files for DVC's charts.

Both render user-supplied text literally, never as math or HTML. matplotlib is slow to import, so
only the functions that need it import it.
"""

import functools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from steadfit.core.determinism import is_cpu_dispatch_configured
from steadfit.core.io import open_atomic, write_csv

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

BLUE, ORANGE, GRAY = "#2563eb", "#ea580c", "#94a3b8"
_RC_PARAMS: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "grid.color": "#e2e8f0",
    "legend.frameon": False,
}
_BUNDLED_FONT = "DejaVu Sans"
_FALLBACK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Source Han Sans", "WenQuanYi Zen Hei"),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Droid Sans Fallback"),
)
_HTML_TAG_START_PATTERN = re.compile(r"<(?=[/!a-zA-Z])")

logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)


@contextmanager
def open_figure(target: Path | IO[bytes], width: float, height: float) -> Iterator["Figure"]:
    """Create a figure of `width` × `height` inches, and save it to `target` after the block.

    The user's matplotlibrc is ignored.
    """
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_RC_PARAMS | {"font.family": _list_fonts()})
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with open_atomic(target) if isinstance(target, Path) else nullcontext(target) as file:
            figure.savefig(file, format="png", dpi=110, metadata={"Software": None})


def set_percent_ticks(*axes: "Axis") -> None:
    """Label the ticks of each of `axes`, whose values are fractions, as percentages."""
    from matplotlib.ticker import PercentFormatter

    for axis in axes:
        axis.set_major_formatter(PercentFormatter(1))


def truncate_axis_labels(names: Sequence[str], limit: int = 24) -> list[str]:
    """Shorten `names` to `limit` characters, escaping any character that no font can render."""
    labels = ("".join(map(_escape_missing_glyph, name)) for name in names)
    half_length = limit // 2
    return [
        label if len(label) <= limit else f"{label[: half_length - 1]}…{label[-half_length:]}"
        for label in labels
    ]


def write_chart_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write the data for a DVC chart, with HTML tags in `rows` escaped."""
    write_csv(path, header, ([_escape_html_tags(cell) for cell in row] for row in rows))


@functools.cache
def _list_fonts() -> list[str]:
    """Return the font families to use. A portable run uses none of the system's fonts."""
    from matplotlib import font_manager

    installed_fonts = set() if is_cpu_dispatch_configured() else set(font_manager.get_font_names())
    return [_BUNDLED_FONT, *(name for name in _FALLBACK_FONTS if name in installed_fonts)]


@functools.cache
def _escape_missing_glyph(character: str) -> str:
    from matplotlib import font_manager

    fonts = (font_manager.get_font(font_manager.findfont(name)) for name in _list_fonts())
    has_glyph = any(font.get_char_index(ord(character)) for font in fonts)
    return character if has_glyph else f"\\u{ord(character):04x}"


def _escape_html_tags(cell: Any) -> Any:
    """Insert a zero-width space after `<`, because DVC embeds cells in a script unescaped."""
    return _HTML_TAG_START_PATTERN.sub("<\u200b", cell) if isinstance(cell, str) else cell
