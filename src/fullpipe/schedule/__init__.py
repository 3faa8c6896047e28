"""Schedules as data: simulate them, lower them to programs, and verify those. Imports no torch."""

# Every import here is an export.
# ruff: noqa: F401
# mypy: implicit-reexport

from fullpipe.schedule.collectives import add_collectives, add_lockstep, first_microbatches
from fullpipe.schedule.costs import Costs
from fullpipe.schedule.dataflow import Dataflow, cached_dataflow, dataflow, first_stages
from fullpipe.schedule.instructions import (
    Action,
    AllReduceTied,
    AwaitReceive,
    Collective,
    CommitUpdate,
    Copy,
    CopyPhase,
    FreeSend,
    Instruction,
    Message,
    PairedOps,
    Program,
    Receive,
    Send,
)
from fullpipe.schedule.lower import lower
from fullpipe.schedule.memory import memory_over_time, peak_memory
from fullpipe.schedule.ops import PIPEDREAM_2BW, VOCAB_KINDS, Kind, Op, Schedule, nth_backward_unit
from fullpipe.schedule.simulate import simulate
from fullpipe.schedule.spanning import add_validation, window
from fullpipe.schedule.timeline import Event, Timeline
from fullpipe.schedule.verify import verify
