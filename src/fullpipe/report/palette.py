"""The colours of ops: Okabe and Ito's, which colour-blind readers can tell apart. Later chunks are paler."""

from collections.abc import Iterable
from typing import NamedTuple

from fullpipe.report.view import TimelineView
from fullpipe.schedule import Kind

_OPS = {
    Kind.F: ("forward", (0, 114, 178)),
    Kind.B: ("input gradient", (230, 159, 0)),
    Kind.W: ("weight gradient", (0, 158, 115)),
    Kind.BW: ("both gradients", (213, 94, 0)),
    Kind.R: ("recomputation", (117, 81, 168)),
    Kind.E: ("embedding", (86, 180, 233)),
    Kind.S: ("softmax", (204, 121, 167)),
    Kind.C: ("loss", (70, 70, 70)),
    Kind.T: ("head's gradient", (240, 228, 66)),
    Kind.G: ("embedding's gradient", (138, 148, 158)),
}
MEANINGS = {kind: meaning for kind, (meaning, _) in _OPS.items()}
# For the parts of a stacked bar.
SERIES = ("#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7", "#8a949e", "#d55e00", "#f0e442")
_PALEST = 0.5


class Colour(NamedTuple):
    rgb: tuple[int, ...]

    @property
    def fill(self) -> str:
        return "#" + bytes(self.rgb).hex()

    @property
    def dark(self) -> bool:
        red, green, blue = self.rgb
        return 0.299 * red + 0.587 * green + 0.114 * blue < 135

    @property
    def ink(self) -> str:
        """The colour for text that is drawn on this one."""
        return "#ffffff" if self.dark else "#14202b"


def op_colour(kind: Kind, chunk: int = 0, chunks: int = 1) -> Colour:
    """Returns the colour of an op of this kind, paler for a later one of its rank's `chunks` stages."""
    white = _PALEST * chunk / max(1, chunks - 1)
    return Colour(tuple(round(value + (255 - value) * white) for value in _OPS[kind][1]))


def kinds_in(views: Iterable[TimelineView]) -> list[Kind]:
    used = {kind for view in views for kind in view.kinds}
    return [kind for kind in Kind if kind in used]
