import pytest

from fullpipe.errors import FullpipeError
from fullpipe.lowering import lower
from fullpipe.schedule import (
    AllReduceTied,
    AwaitReceive,
    Costs,
    FreeSend,
    Kind,
    Op,
    Program,
    Receive,
    Schedule,
    Send,
    StepSpec,
    verify,
)
from fullpipe.schedule.families import build
from fullpipe.schedule.instructions import Message

# 1F1B on two ranks with two micro-batches. Messages a and b go forward, and x and y are their gradients.
MESSAGES = {
    "a": Message(False, 1, 0, 0, 1),
    "b": Message(False, 1, 1, 0, 1),
    "x": Message(True, 0, 0, 1, 0),
    "y": Message(True, 0, 1, 1, 0),
}
VERBS = {"send": Send, "recv": Receive, "await": AwaitReceive, "free": FreeSend}
FIRST = "F0 send:a F1 send:b recv:x await:x BW0 recv:y await:y BW1 free:a free:b"
SECOND = "recv:a recv:b await:a F0 BW0 send:x await:b F1 BW1 send:y free:x free:y"


def parse(*texts):
    def instruction(rank, word):
        verb, _, name = word.partition(":")
        if verb == "sum":
            return AllReduceTied(tuple(map(int, name)))
        return VERBS[verb](MESSAGES[name]) if name else Op(Kind(word[:-1]), rank, int(word[-1]))

    code = tuple(tuple(instruction(rank, word) for word in text.split()) for rank, text in enumerate(texts))
    return Program(build("1f1b", 2, 2), code)


def test_a_sound_program_passes():
    verify(parse(FIRST + " sum:01", SECOND + " sum:01"))


@pytest.mark.parametrize(
    ("rank", "old", "new", "message"),
    [
        (0, "F0 send:a", "send:a F0", r"Send .*rank 0, instruction 0.* before .* is produced"),
        (0, "send:b ", "", "FreeSend .* before .* is sent"),
        (0, "send:a", "send:a send:a", "Send .*instruction 2.* twice"),
        (0, "free:a", "", "rank 0, instruction 1.* never freed"),
        (0, "free:a", "free:a free:a", "FreeSend .* twice"),
        (0, "await:x BW0", "BW0 await:x", r"BW\(.* before .* is awaited"),
        (0, "recv:x await:x", "await:x recv:x", "AwaitReceive .* before .* is posted"),
        (0, "recv:x", "recv:x recv:a", "wrong rank"),
        (0, "BW1", "", r"rank 0 never runs BW\(stage 0, micro-batch 1"),
        (0, "F0 send:a F1 send:b", "F1 send:b F0 send:a", "stands where the schedule has F"),
        (1, "recv:a recv:b", "recv:b recv:a", "mismatched: Send .*rank 0, instruction 1.*rank 1, instruction 0"),
        # A receive posted too early holds up the sends behind it.
        (0, "F0 send:a F1 send:b recv:x", "recv:x F0 send:a F1 send:b", "deadlocks.*rank 0, instruction 0"),
        # Both ranks send first, which only buffering would forgive.
        (1, "recv:b await:a F0 BW0 send:x", "await:a F0 BW0 send:x recv:b", "deadlocks.* Send .* Send "),
        (0, "free:b", "free:b sum:01", "deadlocks.*AllReduceTied"),
        (0, "free:b", "free:b sum:1", "must list this rank"),
        (0, "free:b", "free:b sum:02", "only ranks that exist"),
    ],
)
def test_a_broken_program_is_refused(rank, old, new, message):
    texts = [FIRST, SECOND]
    texts[rank] = texts[rank].replace(old, new)
    with pytest.raises(FullpipeError, match=message):
        verify(parse(*texts))


def test_a_collective_may_not_overtake_a_message():
    with pytest.raises(FullpipeError, match="deadlocks"):
        verify(parse(FIRST.replace("send:a", "send:a sum:01"), "sum:01 " + SECOND))


def test_collectives_need_one_order():
    code = ((0, 1), (0, 2)), ((1, 2), (0, 1)), ((0, 2), (1, 2))
    with pytest.raises(FullpipeError, match="deadlocks"):
        verify(Program(build("1f1b", 3, 1).truncated(0), tuple(tuple(map(AllReduceTied, ties)) for ties in code)))


def test_a_fault_between_stages_of_one_rank_is_refused():
    orders = ((Op(Kind.F, 1, 0), Op(Kind.F, 0, 0)),)
    with pytest.raises(FullpipeError, match="cycle"):
        verify(Program(Schedule((0, 0), orders), orders))


def test_no_instruction_can_be_dropped_or_doubled():
    schedule = build("zbv", 3, 2)
    code = lower(StepSpec(schedule, Costs.uniform(schedule.placement), tied_ranks=[(0, 2)])).instructions
    for rank, own in enumerate(code):
        for index in range(len(own)):
            for changed in own[:index] + own[index + 1 :], own[: index + 1] + own[index:]:
                with pytest.raises(FullpipeError, match="rank"):
                    verify(Program(schedule, (*code[:rank], changed, *code[rank + 1 :])))
