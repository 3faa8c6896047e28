"""The proof, before any tensor moves, that a program neither deadlocks nor mixes up messages or collectives."""

from collections.abc import Iterator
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
    Receive,
    Recompute,
    Send,
    Transfer,
)
from fullpipe.schedule.network import Network
from fullpipe.schedule.ops import VOCAB_KINDS, Kind, Op, Schedule
from fullpipe.schedule.program import Code, Program, describe_instruction
from fullpipe.schedule.simulate import simulate


def verify(*replicas: Program) -> None:
    """Raises a FullpipeError that names the rank and instruction at fault, unless the programs can run side by side.

    Replicas that run the same program need to be given only once. The time taken is linear in the programs.
    """
    for program in replicas:
        _check_replica(program)
    Network(replicas).run()


def _check_replica(program: Program) -> None:
    schedule = program.schedule
    if len(program.instructions) != schedule.pp:
        raise FullpipeError(f"the program has {len(program.instructions)} ranks, but its schedule has {schedule.pp}.")
    # Stages on one rank exchange no messages, so only the simulator sees a fault in their order.
    simulate(schedule, Costs.uniform(schedule.placement))
    wholes = []  # a window's instructions between its prologue and its epilogue
    for rank, paired_code in enumerate(program.instructions):
        code = tuple(_unpair(schedule, rank, paired_code))
        whole = (*program.prologue[rank], *code, *program.epilogue[rank]) if program.prologue else code
        wholes.append(whole)
        _check_ops(schedule, rank, whole)
        _check_data_flow(schedule, rank, whole)
        _check_collectives(schedule, rank, code)
        _check_lockstep(rank, code)
        _check_copies(rank, code)
        _check_recompute(rank, code)
    if program.prologue:
        for rank, code in enumerate(program.instructions):
            _find_commit(rank, code)
            _check_drained(rank, code)
        Network([Program(schedule, tuple(wholes))]).run()
    elif any(isinstance(instruction, CommitUpdate) for code in program.instructions for instruction in code):
        _check_rollback(program)


def _unpair(schedule: Schedule, rank: int, code: Code) -> Iterator[Instruction]:
    """Yields the instructions with each `PairedOps` split into its forward and backward, checked to be independent."""
    positions = {op: position for position, op in enumerate(schedule.orders[rank])}
    for index, pair in enumerate(code):
        if not isinstance(pair, PairedOps):
            yield pair
            continue
        forward, backward = _op_of_half(pair.forward), _op_of_half(pair.backward)
        if forward is None or backward is None:
            where = describe_instruction(rank, code, index)
            raise FullpipeError(f"each half of {where} must be Enter, its op and Leave, and nothing else.")
        if forward.kind is not Kind.F or not dataflow(schedule).can_pair(forward, backward):
            raise _error(rank, code, index, "must pair an F with a B, W or BW of which it is independent")
        forward_leads = positions.get(forward, -1) < positions.get(backward, -1)
        yield from pair.forward + pair.backward if forward_leads else pair.backward + pair.forward


def _op_of_half(half: Code) -> Op | None:
    """Returns the op that one half of a pair enters and leaves, or None if the half holds anything else."""
    if not (half and isinstance(half[0], Collective) and (op := half[0].op)):
        return None
    enter, leave = Collective(Action.ENTER, op.stage, op), Collective(Action.LEAVE, op.stage, op)
    return op if half in ((enter, op, leave), (enter, leave)) else None


def _check_ops(schedule: Schedule, rank: int, code: Code) -> None:
    """Checks that the rank runs exactly the schedule's ops, in the schedule's order."""
    ops = ((index, op) for index, op in enumerate(code) if isinstance(op, Op))
    for found, expected in zip_longest(ops, schedule.orders[rank]):
        if found is None:
            raise FullpipeError(f"rank {rank} never runs {expected}.")
        if found[1] != expected:
            raise _error(rank, code, found[0], f"stands where the schedule has {expected or 'no op'}")


# The life of a message on each of its ranks: an Op produces or consumes it, and every step follows the one named here.
_ON_SOURCE: dict[type, type | None] = {Op: None, Send: Op, FreeSend: Send}
_ON_TARGET: dict[type, type | None] = {Receive: None, AwaitReceive: Receive, Op: AwaitReceive}
_TOO_EARLY = {Op: "produced", Send: "sent", Receive: "posted for receiving", AwaitReceive: "awaited"}
_UNFINISHED = {Op: "sent", Send: "freed", Receive: "awaited", AwaitReceive: "used"}


def _check_data_flow(schedule: Schedule, rank: int, code: Code) -> None:
    """Checks that every message goes through its whole life on this rank, once and in order."""
    seen: set[tuple[Message, type]] = set()
    unfinished: dict[Message, int] = {}
    flow = dataflow(schedule)

    def advance(message: Message, life: dict[type, type | None], index: int) -> None:
        step = type(code[index])
        if (message, step) in seen:
            raise _error(rank, code, index, "comes twice")
        if (earlier := life[step]) and (message, earlier) not in seen:
            raise _error(rank, code, index, f"comes before {message} is {_TOO_EARLY[earlier]}")
        seen.add((message, step))
        if step in life.values():
            unfinished[message] = index
        else:
            del unfinished[message]

    for index, instruction in enumerate(code):
        if isinstance(instruction, Op):
            for message in flow.incoming(instruction):
                advance(message, _ON_TARGET, index)
            for message in flow.outgoing(instruction):
                advance(message, _ON_SOURCE, index)
        elif isinstance(instruction, AllReduceTied):
            ranks = instruction.ranks
            if rank not in ranks or len(set(ranks)) < len(ranks) or not all(0 <= r < schedule.pp for r in ranks):
                raise _error(rank, code, index, "must list this rank, and only ranks that exist, once")
        elif isinstance(instruction, Transfer):
            message, is_source = instruction.message, isinstance(instruction, Send | FreeSend)
            if rank != (message.source if is_source else message.target):
                raise _error(rank, code, index, "is on the wrong rank")
            advance(message, _ON_SOURCE if is_source else _ON_TARGET, index)
    for index in unfinished.values():
        where = describe_instruction(rank, code, index)
        raise FullpipeError(f"the message of {where} is never {_UNFINISHED[type(code[index])]}.")


# The order of things in a stage's step. Its ops stand where None does.
_STAGE_LIFE = (Action.GATHER, Action.AWAIT_GATHER, None, Action.REDUCE, Action.AWAIT_REDUCE)


def _check_collectives(schedule: Schedule, rank: int, code: Code) -> None:
    """Checks that a stage's weights are gathered before its first op, and its gradients reduced once after its last."""
    latest: dict[int, int] = {}
    actions: dict[int, set[Action]] = {stage: set() for stage, owner in enumerate(schedule.placement) if owner == rank}
    is_after_tied = False
    for index, instruction in enumerate(code):
        is_after_tied |= isinstance(instruction, AllReduceTied)
        if not isinstance(instruction, Op | Collective) or getattr(instruction, "op", None):
            continue
        stage, action = instruction.stage, getattr(instruction, "action", None)
        if stage not in actions:
            raise _error(rank, code, index, "is on the wrong rank")
        if action in actions[stage]:
            raise _error(rank, code, index, "comes twice")
        if _STAGE_LIFE.index(action) < latest.get(stage, 0) or (is_after_tied and action):
            order = "Gather, AwaitGather, the stage's ops, Reduce, AwaitReduce, AllReduceTied"
            raise _error(rank, code, index, f"comes too late; the order is {order}")
        latest[stage] = _STAGE_LIFE.index(action)
        actions[stage] |= {action} if action else set()
    needed = {action for done in actions.values() for action in done}
    needed |= {action for pair in STARTED_BY.items() if needed & set(pair) for action in pair}
    for stage, done in actions.items():
        for action in sorted(needed - done):
            raise FullpipeError(f"rank {rank} never runs {Collective(action, stage)}.")


def _check_lockstep(rank: int, code: Code) -> None:
    """Checks that, if the rank enters any op, each op that runs blocks lies between its own Enter and Leave."""
    if not any(isinstance(instruction, Collective) and instruction.op for instruction in code):
        return
    entered = None
    for index, instruction in enumerate(code):
        if isinstance(instruction, Collective) and instruction.op:
            is_enter = instruction.action is Action.ENTER
            if entered != (None if is_enter else instruction.op):
                raise _error(rank, code, index, "breaks the order Enter, the op, Leave")
            entered = instruction.op if is_enter else None
        elif isinstance(instruction, Op) and instruction.kind not in VOCAB_KINDS and instruction != entered:
            raise _error(rank, code, index, "runs outside its Enter and Leave")
    if entered:
        raise FullpipeError(f"rank {rank} never leaves {entered}.")


def _check_copies(rank: int, code: Code) -> None:
    """Checks that offloaded activations go through each copy phase once, after their F and before their B."""
    lives = {(copy.stage, copy.microbatch): list[str]() for copy in code if isinstance(copy, Copy)}
    for instruction in code if lives else ():
        if isinstance(instruction, Copy):
            lives[instruction.stage, instruction.microbatch].append(instruction.phase)
        elif isinstance(instruction, Op) and instruction.kind in (Kind.F, Kind.B, Kind.BW):
            lives.get((instruction.stage, instruction.microbatch), []).append(instruction.kind)
    for (stage, microbatch), life in lives.items():
        if life not in ([Kind.F, *CopyPhase, Kind.B], [Kind.F, *CopyPhase, Kind.BW]):
            raise FullpipeError(
                f"rank {rank} runs {', '.join(life)} for stage {stage}, micro-batch {microbatch}; "
                f"the order is F, {', '.join(CopyPhase)}, B."
            )


def _check_recompute(rank: int, code: Code) -> None:
    """Checks that only the wait for a gradient stands between an R and its B, whose weights and inputs it needs."""
    for index, instruction in enumerate(code):
        if isinstance(instruction, Recompute):
            later = (code[at] for at in range(index + 1, len(code)) if not isinstance(code[at], AwaitReceive))
            if next(later, None) not in [instruction.op._replace(kind=kind) for kind in (Kind.B, Kind.BW)]:
                raise _error(rank, code, index, "must come right before its B and the wait for its gradient")


def _check_rollback(program: Program) -> None:
    """Checks what runs if the previous update is rolled back: it makes no gradient, and ends all that it starts."""
    codes = []
    for rank, code in enumerate(program.instructions):
        position, commit = _find_commit(rank, code)
        for index in range(position):
            if needs_committed_weights(code[index], program.schedule.stages):
                raise _error(rank, code, index, "comes before the previous update is committed")
        codes.append((*code[:position], *(commit.on_rollback or ())))
    for rank, code in enumerate(codes):
        _check_drained(rank, code)
    Network([Program(program.schedule, tuple(codes))]).run()


def _find_commit(rank: int, code: Code) -> tuple[int, CommitUpdate]:
    """Returns the rank's `CommitUpdate` with its index. Raises FullpipeError unless there is exactly one."""
    commits = [(index, commit) for index, commit in enumerate(code) if isinstance(commit, CommitUpdate)]
    if len(commits) != 1:
        raise FullpipeError(f"rank {rank} commits the previous update {len(commits)} times; all ranks must, once.")
    return commits[0]


def _check_drained(rank: int, code: Code) -> None:
    """Checks that the instructions leave no message in flight, and end none that they did not start."""
    for start, end in ((Send, FreeSend), (Receive, AwaitReceive)):
        started, ended = ({step.message for step in code if isinstance(step, kind)} for kind in (start, end))
        for message in started ^ ended:
            raise FullpipeError(f"rank {rank} stops with {message} in flight.")


def _error(rank: int, code: Code, index: int, fault: str) -> FullpipeError:
    return FullpipeError(f"{describe_instruction(rank, code, index)} {fault}.")
