"""Schedules as data: simulate them, lower them to programs, and verify those. Imports no torch."""

# Every import here is an export.
# ruff: noqa: F401
# mypy: implicit-reexport

from fullpipe.schedule.collectives import add_collectives, add_lockstep, first_microbatches
from fullpipe.schedule.costs import Costs
from fullpipe.schedule.dataflow import Dataflow, dataflow, flow_of, homes
from fullpipe.schedule.instructions import (
    Action,
    AwaitReceive,
    Collective,
    Copy,
    FreeSend,
    Instruction,
    Leg,
    Message,
    Program,
    Receive,
    Send,
    Settle,
    SumTied,
    Together,
)
from fullpipe.schedule.lower import lower
from fullpipe.schedule.memory import memory_over_time, peak_memory
from fullpipe.schedule.ops import STALE, VOCABULARY, Kind, Op, Schedule, backward_turn
from fullpipe.schedule.simulate import simulate
from fullpipe.schedule.spanning import add_validation, window
from fullpipe.schedule.timeline import Event, Timeline
from fullpipe.schedule.verify import verify
