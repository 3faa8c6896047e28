"""Prove that a program neither deadlocks nor mixes up messages or collectives, before any tensor moves."""

from collections.abc import Sequence
from itertools import zip_longest

from fullpipe.errors import FullpipeError
from fullpipe.schedule.costs import Costs
from fullpipe.schedule.dataflow import dataflow, needs_committed_weights
from fullpipe.schedule.instructions import (
    STARTED_BY,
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
    describe_instruction,
)
from fullpipe.schedule.network import Network
from fullpipe.schedule.ops import Kind, Op, Schedule
from fullpipe.schedule.simulate import simulate


def verify(*replicas: Program) -> None:
    """Raise a FullpipeError that names the rank and instruction at fault. Takes time linear in the programs.

    Replicas that run the same program need to be given only once.
    """
    for program in replicas:
        _check_alone(program)
        if any(isinstance(one, CommitUpdate) for code in program.instructions for one in code):
            verify_part(_called_off(program))
    Network(replicas).run()


def verify_part(part: Program) -> None:
    """For some of a verified program's instructions: they do not deadlock, and leave no message under way."""
    for rank, code in enumerate(part.instructions):
        for start, end in ((Send, FreeSend), (Receive, AwaitReceive)):
            begun, ended = ({one.message for one in code if isinstance(one, kind)} for kind in (start, end))
            for message in begun ^ ended:
                raise FullpipeError(f"rank {rank} stops with {message} under way.")
    Network([part]).run()


def _called_off(program: Program) -> Program:
    """What runs if the step before does not stand."""
    ranks = []
    for rank, code in enumerate(program.instructions):
        settles = [(index, one) for index, one in enumerate(code) if isinstance(one, CommitUpdate)]
        if len(settles) != 1:
            raise FullpipeError(f"rank {rank} settles the step before {len(settles)} times; all ranks must, once.")
        for index in range(settles[0][0]):
            if needs_committed_weights(code[index], program.schedule.stages):
                raise FullpipeError(
                    f"{describe_instruction(rank, code, index)} comes before the step before is settled."
                )
        ranks.append((*code[: settles[0][0]], *(settles[0][1].on_rollback or ())))
    return Program(program.schedule, tuple(ranks))


def _check_alone(program: Program) -> None:
    schedule = program.schedule
    if len(program.instructions) != schedule.pp:
        raise FullpipeError(f"the program has {len(program.instructions)} ranks, but its schedule has {schedule.pp}.")
    # Stages on one rank exchange no messages, so only the simulator sees a fault in their order.
    simulate(schedule, Costs.uniform(schedule.placement))
    for rank, code in enumerate(program.instructions):
        _check_ops(schedule, rank, code)
        _check_data_flow(schedule, rank, code)
        _check_collectives(schedule, rank, code)
        _check_trips(rank, code)


def _check_ops(schedule: Schedule, rank: int, code: Sequence[Instruction]) -> None:
    ops = ((index, op) for index, op in enumerate(code) if isinstance(op, Op))
    for found, expected in zip_longest(ops, schedule.orders[rank]):
        if found is None:
            raise FullpipeError(f"rank {rank} never runs {expected}.")
        if found[1] != expected:
            raise FullpipeError(
                f"{describe_instruction(rank, code, found[0])} stands where the schedule has {expected or 'no op'}."
            )


# The life of a message on each of its ranks: an Op produces or consumes it, and every step follows the one named here.
_ON_SOURCE: dict[type, type | None] = {Op: None, Send: Op, FreeSend: Send}
_ON_TARGET: dict[type, type | None] = {Receive: None, AwaitReceive: Receive, Op: AwaitReceive}
_TOO_EARLY = {Op: "produced", Send: "sent", Receive: "posted for receiving", AwaitReceive: "awaited"}
_UNFINISHED = {Op: "sent", Send: "freed", Receive: "awaited", AwaitReceive: "used"}


def _check_data_flow(schedule: Schedule, rank: int, code: Sequence[Instruction]) -> None:
    """Every message goes through its whole life on this rank, once and in order."""
    seen: set[tuple[Message, type]] = set()
    unfinished: dict[Message, int] = {}
    flow = dataflow(schedule)

    def advance(message: Message, life: dict[type, type | None], index: int) -> None:
        step = type(code[index])
        if (message, step) in seen:
            raise FullpipeError(f"{describe_instruction(rank, code, index)} comes twice.")
        if (earlier := life[step]) and (message, earlier) not in seen:
            raise FullpipeError(
                f"{describe_instruction(rank, code, index)} comes before {message} is {_TOO_EARLY[earlier]}."
            )
        seen.add((message, step))
        if step in life.values():
            unfinished[message] = index
        else:
            del unfinished[message]

    for index, instruction in enumerate(code):
        if isinstance(instruction, Op):
            for needed in flow.incoming(instruction):
                advance(needed, _ON_TARGET, index)
            for made in flow.outgoing(instruction):
                advance(made, _ON_SOURCE, index)
        elif isinstance(instruction, AllReduceTied):
            ranks = instruction.ranks
            if rank not in ranks or len(set(ranks)) < len(ranks) or not all(0 <= r < schedule.pp for r in ranks):
                raise FullpipeError(
                    f"{describe_instruction(rank, code, index)} must list this rank, and only ranks that exist, once."
                )
        elif not isinstance(instruction, Collective | Copy | CommitUpdate | PairedOps):
            message, sends = instruction.message, isinstance(instruction, Send | FreeSend)
            if rank != (message.source if sends else message.target):
                raise FullpipeError(f"{describe_instruction(rank, code, index)} is on the wrong rank.")
            advance(message, _ON_SOURCE if sends else _ON_TARGET, index)
    for index in unfinished.values():
        raise FullpipeError(
            f"the message of {describe_instruction(rank, code, index)} is never {_UNFINISHED[type(code[index])]}."
        )


# The order of things in a stage's step. Its ops stand where None does.
_STAGE_LIFE = (Action.GATHER, Action.AWAIT_GATHER, None, Action.REDUCE, Action.AWAIT_REDUCE)


def _check_collectives(schedule: Schedule, rank: int, code: Sequence[Instruction]) -> None:
    """A stage's weights are there before its first op, and its gradients are reduced once, after its last."""
    latest: dict[int, int] = {}
    actions: dict[int, set[Action]] = {stage: set() for stage, home in enumerate(schedule.placement) if home == rank}
    tied = False
    for index, instruction in enumerate(code):
        tied |= isinstance(instruction, AllReduceTied)
        if not isinstance(instruction, Op | Collective) or getattr(instruction, "op", None):
            continue
        stage, action = instruction.stage, getattr(instruction, "action", None)
        if stage not in actions:
            raise FullpipeError(f"{describe_instruction(rank, code, index)} is on the wrong rank.")
        if action in actions[stage]:
            raise FullpipeError(f"{describe_instruction(rank, code, index)} comes twice.")
        if _STAGE_LIFE.index(action) < latest.get(stage, 0) or (tied and action):
            raise FullpipeError(
                f"{describe_instruction(rank, code, index)} comes too late; "
                "the order is Gather, AwaitGather, the stage's ops, Reduce, AwaitReduce, SumTied."
            )
        latest[stage] = _STAGE_LIFE.index(action)
        actions[stage] |= {action} if action else set()
    needed = {action for done in actions.values() for action in done}
    needed |= {action for pair in STARTED_BY.items() if needed & set(pair) for action in pair}
    for stage, done in actions.items():
        for action in sorted(needed - done):
            raise FullpipeError(f"rank {rank} never runs {Collective(action, stage)}.")


def _check_trips(rank: int, code: Sequence[Instruction]) -> None:
    """Activations that leave for the host take each leg once, after their F and before their B."""
    lives: dict[tuple[int, int], list[Kind | CopyPhase]] = {
        (c.stage, c.microbatch): [] for c in code if type(c) is Copy
    }
    for one in code if lives else ():
        if isinstance(one, Copy) or (isinstance(one, Op) and one.kind in (Kind.F, Kind.B, Kind.BW)):
            lives.get((one.stage, one.microbatch), []).append(one.phase if isinstance(one, Copy) else one.kind)
    for (stage, microbatch), life in lives.items():
        if life not in ([Kind.F, *CopyPhase, Kind.B], [Kind.F, *CopyPhase, Kind.BW]):
            raise FullpipeError(
                f"rank {rank} runs {', '.join(life)} for stage {stage}, micro-batch {microbatch}; "
                f"the order is F, {', '.join(CopyPhase)}, B."
            )
