"""A command's refusals name flags, and not `Pipeline`'s arguments."""

import re
from collections import defaultdict

import pytest

from fullpipe.cli.spelling import spell_as_flags
from fullpipe.unsupported import REFUSALS


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("tp=2 does not divide 9 heads; use tp=1 or tp=3.", "--tp 2 does not divide 9 heads; use --tp 1 or --tp 3."),
        ("add lora_rank, or use fsdp=False.", "add --lora-rank, or use --no-fsdp."),
        ("quantize='none' and lora_dropout=0.1.", "--quantize none and --lora-dropout 0.1."),
        ("partition=[3, 4] or trust_remote_code=True", "--partition 3,4 or --trust-remote-code"),
        ("this schedule has no slices", None),
        ("runs/lora_rank=4/tp=2 has no lora_rank.json or 'lora_rank'; pass --lora-rank", None),
        ("add --trust-remote-code, or in Python trust_remote_code=True", None),
        ("plan.json: vocab_parallel is missing", None),
        ("job.toml has lora_rank twice", None),
    ],
)
def test_arguments_become_flags_and_all_else_stays(message, expected):
    assert spell_as_flags(message) == (expected or message)


def test_no_pair_of_flags_is_refused_in_pythons_words():
    for pair, message in REFUSALS.items():
        spelled = spell_as_flags(message.format_map(defaultdict(lambda: 2)))
        assert not re.search(r"lora_|vocab_parallel|_optimizer|fsdp=|tp=|ep=", spelled), pair
