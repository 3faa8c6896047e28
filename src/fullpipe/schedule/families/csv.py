"""The compute-only CSV format of torch.distributed.pipelining: a row for each rank, a cell for each op.

0F0,0F1,0I0,0W0,0I1,0W1        <stage><kind><micro-batch>
,1F0,1B0,1F1,1B1               I is our B, and B is our BW; empty cells mean nothing

The vocabulary passes E, S, C, T and G are our own addition.
"""

import re
from pathlib import Path

from fullpipe.errors import FullpipeError
from fullpipe.schedule import VOCAB_KINDS, Kind, Op, Schedule
from fullpipe.text import read_text

MAX_BYTES = 32 << 20

_KINDS = {"F": Kind.F, "I": Kind.B, "W": Kind.W, "B": Kind.BW} | {str(kind): kind for kind in VOCAB_KINDS}
_LETTERS = {kind: letter for letter, kind in _KINDS.items()}
# No op holds a delimiter, a quote or a space, so the cells can be found without guessing the file's dialect.
_CELL = re.compile(r"""[^\s,;|"']+""")
_OP = re.compile(r"([0-9]{1,9})([FIWBESCTG])([0-9]{1,9})")
_OVERLAP = re.compile(r"\(([^()]*)\)OVERLAP_F_B")  # a forward and a backward that torch may run at once
_COMMUNICATION = re.compile(r"[0-9]+(SEND_|RECV_|UNSHARD|RESHARD|REDUCE_GRAD)")


def dumps(schedule: Schedule) -> str:
    rows = (",".join(f"{op.stage}{_LETTERS[op.kind]}{op.microbatch}" for op in order) for order in schedule.orders)
    return "".join(f"{row}\n" for row in rows)


def read_orders(path: Path) -> list[list[Op]]:
    """Reads each rank's ops from a CSV file, without checking that they make a schedule."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise FullpipeError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a schedule.")
    orders = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        cells = _CELL.findall(_OVERLAP.sub(r"\1", line.upper()))
        if cells and not line.startswith("sep="):  # Excel's note of the delimiter
            orders.append([parse(cell, f"{path}, line {number}") for cell in cells])
    return orders


def parse(cell: str, place: str) -> Op:
    """Parses a cell such as "2F0" into an op. `place` names the cell's file and line in an error."""
    if match := _OP.fullmatch(cell):
        return Op(_KINDS[match[2]], int(match[1]), int(match[3]))
    if _COMMUNICATION.match(cell):
        raise FullpipeError(f"{place}: {cell} is communication; write the file with format='compute_only'.")
    raise FullpipeError(
        f"{place}: {cell[:40]!r} is no op; write a row for each rank and no header, with cells such as 2F0: "
        "the stage, then F, I (input gradient), W (weight gradient) or B (both), then the micro-batch."
    )
