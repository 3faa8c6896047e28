"""Schedules and programs as data, with their simulator, general lowering passes and verifier. Imports no torch."""

# Every import here is an export.
# ruff: noqa: F401
# mypy: implicit-reexport

from fullpipe.schedule.costs import BlockMemory, Costs, Rebuild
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
    Receive,
    Recompute,
    Send,
)
from fullpipe.schedule.memory import peak_memory
from fullpipe.schedule.ops import PIPEDREAM_2BW, VOCAB_KINDS, Kind, Op, Schedule, nth_backward_unit
from fullpipe.schedule.program import Program, StepSpec, Window
from fullpipe.schedule.recompute import memory_over_time
from fullpipe.schedule.simulate import simulate
from fullpipe.schedule.timeline import Event, Timeline
from fullpipe.schedule.verify import verify
