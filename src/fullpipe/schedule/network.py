"""Replay the programs of all replicas under NCCL's rules in their strictest form.

There are no tags and no buffering. A rank's sends, receives and collectives share one queue and finish in posting
order, each only once it is at the head of every queue it involves.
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
    Program,
    Receive,
    Send,
    Transfer,
    describe_instruction,
)


def _blocks(instruction: Instruction) -> bool:
    return isinstance(instruction, AllReduceTied) or (
        isinstance(instruction, Collective) and instruction.op is not None
    )


class Network:
    """Runs each rank until it blocks. Progress never disables other progress, so one interleaving speaks for all."""

    def __init__(self, replicas: Sequence[Program]) -> None:
        self.pp = replicas[0].schedule.pp
        self.code = [code for program in replicas for code in program.instructions]  # by node: replica × pp + rank
        self.positions = [0] * len(self.code)
        self.queues: list[deque[int]] = [deque() for _ in self.code]
        self.finished: list[set[Message | Instruction]] = [set() for _ in self.code]
        self.runnable = list(range(len(self.code)))

    def run(self) -> None:
        while self.runnable:
            node = self.runnable.pop()
            self._post(node)
            self._finish_head(node)
        # By the data flow checks a rank waits for all that it posts, so a stuck rank has something in its queue.
        if stuck := [self._describe_head(node) for node, queue in enumerate(self.queues) if queue]:
            raise FullpipeError(f"the program deadlocks, with no peer ready for any of: {'; '.join(stuck)}.")

    def _post(self, node: int) -> None:
        code, queue, finished = self.code[node], self.queues[node], self.finished[node]
        while (index := self.positions[node]) < len(code):
            if queue and _blocks(code[queue[-1]]):
                return
            instruction = code[index]
            if isinstance(instruction, Collective) and instruction.action in STARTED_BY:
                if Collective(STARTED_BY[instruction.action], instruction.stage) not in finished:
                    return
            elif isinstance(instruction, Send | Receive | AllReduceTied | Collective):
                queue.append(index)
            elif isinstance(instruction, Transfer) and instruction.message not in finished:
                return
            self.positions[node] += 1

    def _finish_head(self, node: int) -> None:
        head, offset = self._head(node), node - node % self.pp
        if isinstance(head, Send | Receive):
            members = [offset + head.message.source, offset + head.message.target]
            send, receive = map(self._head, members)
            if not (isinstance(send, Send) and isinstance(receive, Receive)):
                return
            if (send.message.target, receive.message.source) != (head.message.target, head.message.source):
                return
            if send.message != receive.message:
                raise FullpipeError(f"messages are mismatched: {' meets '.join(map(self._describe_head, members))}.")
        elif isinstance(head, AllReduceTied | Collective):
            across_replicas = list(range(node % self.pp, len(self.code), self.pp))
            members = [offset + rank for rank in head.ranks] if isinstance(head, AllReduceTied) else across_replicas
            if any(self._head(member) != head for member in members):
                return
        else:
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
