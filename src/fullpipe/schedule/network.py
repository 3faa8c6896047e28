"""A replay of all replicas' programs under NCCL's rules in their strictest form, which finds deadlocks.

There are no tags and no buffering. A rank's sends, receives and collectives share one queue and finish in posting
order, each only once it is at the head of every queue it involves. The collectives of two paired ops interleave, so a
pair counts as one collective, which only the same pair on every other replica matches.
"""

from collections import deque
from collections.abc import Sequence

from fullpipe.errors import FullpipeError
from fullpipe.schedule.instructions import (
    STARTED_BY,
    AllReduceTied,
    Collective,
    Instruction,
    Message,
    PairedOps,
    Receive,
    Send,
    Transfer,
)
from fullpipe.schedule.ops import Op
from fullpipe.schedule.program import Program, describe_instruction


class Network:
    """The queues of all ranks. Progress never disables other progress, so one interleaving speaks for all."""

    def __init__(self, replicas: Sequence[Program]) -> None:
        self.pp = replicas[0].schedule.pp
        # Indexed by node, which is replica × pp + rank.
        self.code = [list(map(_as_peers_see_it, code)) for program in replicas for code in program.instructions]
        self.positions = [0] * len(self.code)
        self.queues: list[deque[int]] = [deque() for _ in self.code]
        self.finished: list[set[Message | Instruction]] = [set() for _ in self.code]
        self.runnable = list(range(len(self.code)))

    def run(self) -> None:
        """Runs every rank until it blocks for good. Raises FullpipeError on a deadlock or a mismatched message."""
        while self.runnable:
            node = self.runnable.pop()
            self._post_until_blocked(node)
            self._finish_head(node)
        # By the data flow checks a rank waits for all that it posts, so a stuck rank has something in its queue.
        if stuck := [self._describe_head(node) for node, queue in enumerate(self.queues) if queue]:
            raise FullpipeError(f"the program deadlocks, with no peer ready for any of: {'; '.join(stuck)}.")

    def _post_until_blocked(self, node: int) -> None:
        code, queue = self.code[node], self.queues[node]
        while (index := self.positions[node]) < len(code):
            if queue and _is_blocking(code[queue[-1]]):
                return
            instruction = code[index]
            if isinstance(instruction, Collective) and instruction.action in STARTED_BY:
                if Collective(STARTED_BY[instruction.action], instruction.stage) not in self.finished[node]:
                    return
            elif isinstance(instruction, Send | Receive | AllReduceTied | Collective | PairedOps):
                queue.append(index)
            elif isinstance(instruction, Transfer) and instruction.message not in self.finished[node]:
                return
            self.positions[node] += 1

    def _finish_head(self, node: int) -> None:
        """Completes the oldest instruction in the node's queue, if it is also the oldest in the queues of its peers."""
        head, offset = self._head(node), node - node % self.pp
        if head is None:
            return
        if isinstance(head, Send | Receive):
            members = [offset + head.message.source, offset + head.message.target]
            send, receive = map(self._head, members)
            if not (isinstance(send, Send) and isinstance(receive, Receive)):
                return
            if (send.message.target, receive.message.source) != (head.message.target, head.message.source):
                return
            if send.message != receive.message:
                raise FullpipeError(f"messages are mismatched: {' meets '.join(map(self._describe_head, members))}.")
        else:
            across_replicas = list(range(node % self.pp, len(self.code), self.pp))
            members = [offset + rank for rank in head.ranks] if isinstance(head, AllReduceTied) else across_replicas
            if any(self._head(member) != head for member in members):
                return
        for member in members:
            self.queues[member].popleft()
            self.finished[member].add(head.message if isinstance(head, Send | Receive) else head)
        self.runnable += members

    def _head(self, node: int) -> Instruction | None:
        return self.code[node][self.queues[node][0]] if self.queues[node] else None

    def _describe_head(self, node: int) -> str:
        replica = f" of replica {node // self.pp}" if len(self.code) > self.pp else ""
        return describe_instruction(node % self.pp, self.code[node], self.queues[node][0]) + replica


def _is_blocking(instruction: Instruction) -> bool:
    is_lockstep = isinstance(instruction, Collective) and instruction.op is not None
    return is_lockstep or isinstance(instruction, AllReduceTied | PairedOps)


def _as_peers_see_it(instruction: Instruction) -> Instruction:
    """Strips the ops from a pair, since a replica that lacks them posts the same collectives."""
    if not isinstance(instruction, PairedOps):
        return instruction
    halves = instruction.forward, instruction.backward
    return PairedOps(*(tuple(inner for inner in half if not isinstance(inner, Op)) for half in halves))
