import re

import pytest

from fullpipe.report.terminal import draw_timeline
from tests.report.views import view


def test_letters_and_numbers_need_no_colour():
    assert draw_timeline(view("1f1b", 2, 2), 34, colour=False)[:3] == [
        "rank 0 F0-F1-......X0----...X1----",
        "rank 1 ...F0-X0----F1-X1----......",
        "       0                         9",
    ]


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("width", [40, 80, 200])
@pytest.mark.parametrize(("schedule", "pp", "microbatches"), [("zbv", 4, 8), ("interleaved", 12, 96), ("naive", 1, 1)])
def test_rows_line_up_and_fit(schedule, pp, microbatches, width, colour):
    lines = draw_timeline(view(schedule, pp, microbatches), width, colour)
    plain = [re.sub("\x1b.*?m", "", line) for line in lines]
    assert (plain != lines) == colour
    assert len({len(line) for line in plain[:pp]}) == 1
    assert max(map(len, plain)) <= width
