"""Turn a schedule into a program by spelling out its communication.

Ops are visited in the order in which they end in simulation, and each message is posted on both its ranks at the visit
of its producer. Every rank therefore posts in one global order, and the oldest unfinished message is always at the head
of both its queues. On the target, the receive lands before the op that is running as the data leaves:

    source   [  F1  ]Send 1                   [  F2  ]Send 2 ... FreeSend 1
    target      Receive 1 [  F0  ]  AwaitReceive 1 [  F1  ]
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fullpipe.errors import FullpipeError
from fullpipe.features.offload.lowering import place_copies
from fullpipe.schedule.costs import Costs
from fullpipe.schedule.dataflow import dataflow
from fullpipe.schedule.instructions import (
    AllReduceTied,
    AwaitReceive,
    FreeSend,
    Instruction,
    Message,
    Program,
    Receive,
    Send,
)
from fullpipe.schedule.ops import Schedule
from fullpipe.schedule.simulate import causal_events

if TYPE_CHECKING:
    from fullpipe.features.experts.lowering import Pairing

_PATIENCE = 1  # how many sends a rank keeps beyond their time, rather than risk waiting for a peer that runs late


def lower(
    schedule: Schedule, costs: Costs, ties: Iterable[Sequence[int]] = (), pairing: "Pairing | None" = None
) -> Program:
    """The program that runs `schedule`. Each of `ties` lists ranks that share a weight.

    Nothing comes between the two ops of a pair in `pairing`, whose times then count.
    Costs only decide how well transfers overlap compute: the program is free of deadlock whatever the real times are.
    """
    placement, flow = schedule.placement, dataflow(schedule)
    # The sort is stable, so ops that end together, as those of no cost do, stay in causal order.
    events = sorted(pairing.events if pairing else causal_events(schedule, costs), key=lambda event: event.end)
    pairs, starts = pairing.pairs if pairing else {}, {event.op: event.start for event in events}
    firsts = {second: first for first, second in pairs.items()}
    groups = [(firsts[op], op) if op in firsts else (op,) for op, _, _ in events if op not in pairs]
    inputs = [[message for op in ops for message in flow.incoming(op)] for ops in groups]
    consumed_at = {message: starts[ops[0]] for needed, ops in zip(inputs, groups, strict=True) for message in needed}
    copies = place_copies(events, placement, costs.offload)

    code: list[list[Instruction]] = [[] for _ in schedule.orders]
    just_sent: list[list[Message]] = [[] for _ in schedule.orders]
    unfreed: list[list[Message]] = [[] for _ in schedule.orders]
    # Freeing a send waits for its receive to be posted. A later message from the target shows that it has been.
    posted: dict[tuple[int, int], list[Message]] = defaultdict(list)
    vouches_for: dict[Message, list[Message]] = {}
    known_posted: set[Message] = set()
    patience = _PATIENCE * (2 * schedule.pp if schedule.vocab_parallel else 1)  # one op then sends to every rank
    for ops, needed in zip(groups, inputs, strict=True):
        rank, start = placement[ops[0].stage], starts[ops[0]]
        due = [message for message in unfreed[rank] if consumed_at[message] <= start]
        for place, message in enumerate(due, start=1):
            if message in known_posted or place <= len(due) - patience:
                unfreed[rank].remove(message)
                code[rank].append(FreeSend(message))
        code[rank] += copies.before.get(ops[0], ())
        for message in needed:
            code[rank].append(AwaitReceive(message))
            known_posted.update(vouches_for.pop(message))
        code[rank] += ops
        # A send may be freed only now that another op has run, or the sender would wait out the transfer.
        unfreed[rank] += just_sent[rank]
        just_sent[rank] = [message for op in ops for message in flow.outgoing(op)]
        for made in just_sent[rank]:
            code[rank].append(Send(made))
            code[made.target].append(Receive(made))
            posted[rank, made.target].append(made)
            vouches_for[made] = posted.pop((made.target, rank), [])
        code[rank] += copies.after.get(ops[-1], ())

    for rank, last in enumerate(just_sent):
        code[rank] += map(FreeSend, (*unfreed[rank], *last))
    for ranks in sorted({tuple(sorted(set(tie))) for tie in ties}):
        for rank in ranks:
            if not 0 <= rank < schedule.pp:
                raise FullpipeError(f"ranks {ranks} share a weight, but the ranks are 0 to {schedule.pp - 1}.")
            code[rank].append(AllReduceTied(ranks))
    return Program(schedule, tuple(map(tuple, code)))
