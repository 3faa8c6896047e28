import itertools
import re
from pathlib import Path

import pytest

from fullpipe import FullpipeError
from fullpipe.schedule import families as schedules
from fullpipe.schedule.families.custom import resolve_schedule

EXAMPLE = f"{Path(__file__).parents[3]}/examples/custom_schedule.py:lazy_weights"


def test_a_function_in_a_file():
    schedule = resolve_schedule(EXAMPLE, 4, 8)
    assert (schedule.name, schedule.placement, schedule.microbatches) == ("lazy_weights", (0, 1, 2, 3), 8)


def test_the_placement_follows_from_the_ops():
    zbv = schedules.build("zbv", 3, 4)
    assert resolve_schedule(lambda pp, m: zbv.orders, 3, 4).placement == zbv.placement


@pytest.mark.parametrize(
    ("orders", "cause"),
    [
        (None, "returned None"),
        ([[("F", 0, 0)]], "no backward pass"),
        ([[("X", 0, 0)]], "('X', 0, 0), which is no op"),
        ([[("F", 1, 0), ("BW", 1, 0)]], "no rank runs stage 0"),
        ([[("F", 0, 0), ("BW", 0, 0)], []], "rank 1 has no ops"),
        ([[("F", 0, 0), ("W", 0, 0), ("B", 0, 0)]], "W(stage 0, micro-batch 0) before B(stage 0, micro-batch 0)"),
        ([[("F", 0, 0)], [("BW", 0, 0)]], "stage 0 is placed on rank 0"),
        ([[("F", 0, 0), ("BW", 0, 0), ("F", 0, 10**12)]], "missing F(stage 0, micro-batch 1)"),
        ([[("F", 0, 0), ("BW", 0, 0)]], "use pp=1"),
        pytest.param([itertools.repeat(("F", 0, 0))], "ops, the limit", marks=pytest.mark.sweep),
    ],
)
def test_faults_are_named(orders, cause):
    with pytest.raises(FullpipeError, match=re.escape(cause)):
        resolve_schedule(lambda pp, m: orders, 2, 1)


def test_a_cycle_is_named():
    orders = [
        [("F", 0, 0), ("BW", 0, 0), ("F", 0, 1), ("BW", 0, 1)],
        [("F", 1, 1), ("F", 1, 0), ("BW", 1, 0), ("BW", 1, 1)],
    ]
    with pytest.raises(FullpipeError) as caught:
        resolve_schedule(lambda pp, m: orders, 2, 2)
    assert "BW(stage 0, micro-batch 0)" in str(caught.value)
    assert "F(stage 1, micro-batch 1)" in str(caught.value)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "does not exist"),
        ("def other(pp, m): ...", "no function 'mine'"),
        ("def mine(pp, m):\n    return 1 / 0", "line 2: ZeroDivisionError"),
        ("def mine(:", "SyntaxError"),
    ],
)
def test_faulty_files(tmp_path, source, cause):
    if source:
        (tmp_path / "s.py").write_text(source)
    with pytest.raises(FullpipeError, match=cause):
        resolve_schedule(f"{tmp_path}/s.py:mine", 2, 2)


def test_a_memory_limit_holds_for_it_too():
    with pytest.raises(FullpipeError, match="holds 4 micro-batches, over the memory limit of 3"):
        resolve_schedule(EXAMPLE, 4, 8, memory_limit=3)
