from collections import Counter

import pytest

from fullpipe.lowering import lower
from fullpipe.schedule import Send, StepSpec
from tests.report.views import view


@pytest.mark.parametrize("pp", [1, 2, 3])
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zbv"])
def test_messages_are_those_that_the_program_sends(schedule, pp):
    shown = view(schedule, pp, 5)
    program = lower(StepSpec(shown.schedule, shown.costs))
    sent = [step.message for code in program.instructions for step in code if isinstance(step, Send)]
    assert shown.messages == Counter(tuple(sorted((message.source, message.target))) for message in sent)
