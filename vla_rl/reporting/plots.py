"""What the figures that Matplotlib draws have in common. None of it touches pyplot, or the user's own settings."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from matplotlib import rc_context, style

_STYLE = {
    "text.parse_math": False,  # users' text may hold dollar signs
    "svg.fonttype": "none",  # so that text stays text
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "vla-rl",  # else every file differs
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
}


@contextmanager
def plot_style() -> Iterator[None]:
    with style.context("default"), rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def printable(text: str) -> str:
    """Show control characters by their escapes. XML cannot hold them, and LaTeX stops at them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
