"""The first lowering passes, which time a schedule's ops and add the sends and receives between them.

Ops are visited in the order in which they end in simulation, and each message is posted on both its ranks at the visit
of its producer. Every rank therefore posts in one global order, and the oldest unfinished message is always at the head
of both its queues. On the target, the receive lands before the op that is running as the data leaves:

    source   [  F1  ]Send 1                   [  F2  ]Send 2 ... FreeSend 1
    target      Receive 1 [  F0  ]  AwaitReceive 1 [  F1  ]
"""

from collections import defaultdict
from dataclasses import replace

from fullpipe.schedule.dataflow import dataflow
from fullpipe.schedule.instructions import AwaitReceive, FreeSend, Instruction, Message, Receive, Send
from fullpipe.schedule.program import Program, StepSpec
from fullpipe.schedule.simulate import causal_events
from fullpipe.schedule.timeline import sorted_by_end

# How many send buffers a rank keeps beyond their simulated time, rather than risk waiting for a peer that runs late.
_MAX_OVERDUE_SENDS = 1


def drop_backward(program: Program, step: StepSpec) -> Program:
    if not step.forward_only:
        return program
    schedule = program.schedule.forward_only()
    return Program(schedule, schedule.orders)


def add_timing(program: Program, step: StepSpec) -> Program:
    """Simulates the schedule, and records when each op runs in `Program.events`."""
    return replace(program, events=sorted_by_end(causal_events(program.schedule, step.costs)))


def add_messages(program: Program, step: StepSpec) -> Program:
    """Adds each message's Send, Receive, AwaitReceive and FreeSend, none of them between the two ops of a pair.

    The result is free of deadlock however far the real times are from the simulated ones.
    """
    schedule = program.schedule
    flow = dataflow(schedule)
    starts = {event.op: event.start for event in program.events}
    firsts = {second: first for first, second in program.pairs.items()}
    groups = [(firsts[op], op) if op in firsts else (op,) for op, _, _ in program.events if op not in program.pairs]
    inputs = [[message for op in ops for message in flow.incoming(op)] for ops in groups]
    consumed_at = {message: starts[ops[0]] for needed, ops in zip(inputs, groups, strict=True) for message in needed}

    code: list[list[Instruction]] = [[] for _ in schedule.orders]
    just_sent: list[list[Message]] = [[] for _ in schedule.orders]
    unfreed: list[list[Message]] = [[] for _ in schedule.orders]
    # Freeing a send waits for its receive to be posted. A later message from the same peer proves that it has been.
    posted: dict[tuple[int, int], list[Message]] = defaultdict(list)
    acknowledges: dict[Message, list[Message]] = {}
    acknowledged: set[Message] = set()
    max_overdue = _MAX_OVERDUE_SENDS * (2 * schedule.pp if schedule.vocab_parallel else 1)  # an op sends to every rank
    for ops, needed in zip(groups, inputs, strict=True):
        rank = schedule.placement[ops[0].stage]
        overdue = [message for message in unfreed[rank] if consumed_at[message] <= starts[ops[0]]]
        for position, message in enumerate(overdue, start=1):
            if message in acknowledged or position <= len(overdue) - max_overdue:
                unfreed[rank].remove(message)
                code[rank].append(FreeSend(message))
        for message in needed:
            code[rank].append(AwaitReceive(message))
            acknowledged.update(acknowledges.pop(message))
        code[rank] += ops
        # A send may be freed only now that another op has run, or the sender would wait out the transfer.
        unfreed[rank] += just_sent[rank]
        just_sent[rank] = [message for op in ops for message in flow.outgoing(op)]
        for message in just_sent[rank]:
            code[rank].append(Send(message))
            code[message.target].append(Receive(message))
            posted[rank, message.target].append(message)
            acknowledges[message] = posted.pop((message.target, rank), [])

    for rank, last in enumerate(just_sent):
        code[rank] += map(FreeSend, (*unfreed[rank], *last))
    return replace(program, instructions=tuple(map(tuple, code)))
