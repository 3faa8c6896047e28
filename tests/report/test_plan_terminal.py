import io
import re
from dataclasses import replace

import pytest
from rich.console import Console

from fullpipe.formatting import format_bytes
from fullpipe.report.plan_terminal import print_plans
from tests.report.answers import CLUSTER, COMMAND, deep, fitting, overflowing


def shown(answer, command=COMMAND, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    print_plans(answer, command, Console(file=file, width=80, force_terminal=False))
    file.seek(0)
    return file.read()


def flowing(answer):
    return " ".join(shown(answer).split())


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("make", [fitting, deep])
def test_only_the_command_is_wider_than_the_terminal(make, encoding):
    *lines, last = shown(make(), encoding=encoding).splitlines()
    assert last == COMMAND
    assert max(map(len, lines)) <= 80
    assert any(re.fullmatch(r"8.\d+.\d+ fsdp +interleaved .* GB", line) for line in lines)


def test_an_even_split_is_seen_to_overflow_at_its_ends():
    text = flowing(fitting())
    assert "does not fit: ranks 0 and 3 overflow by up to 4.2 GB" in text
    assert "0 77 GB 84.2 GB (4.2 GB over) 73 GB 1 76 GB 72 GB 79 GB" in text


def test_the_source_of_the_figures_is_named():
    assert "predictions, from the device's" in flowing(fitting())
    assert "from blocks timed on this machine" in flowing(replace(fitting(), cluster=replace(CLUSTER, measured=True)))


def test_many_ranks_fold_around_the_ends_and_the_fullest():
    assert re.findall(r"^ *(\d+) +6\.0 ", shown(deep()), re.MULTILINE) == ["0", "1", "21", "32", "62", "63"]
    assert "ranks 0-9 and 63 overflow" in flowing(deep())


def test_when_nothing_fits_there_is_a_remedy_and_no_command():
    text = flowing(overflowing())
    assert "ranks 0, 1 and 3 overflow by up to 16 GB" in text
    assert "Rank 0 needs 96 GB and has 80 GB: activations 53 GB, optimizer 30 GB" in text
    assert "would do: 256, with tp=8, pp=8, dp=4" in text
    assert "torchrun" not in text
    assert "under these pins. Shorten --seq-len" in flowing(replace(overflowing(), fewest=None))


def test_names_stay_text():
    name = "[/bold] [red]x :smile:"
    text = shown(fitting(name + "\x1b[2J"), name)
    assert text.count(name) == 2
    assert "\x1b" not in text


@pytest.mark.parametrize(("value", "text"), [(0, "0 B"), (2**27, "134 MB"), (999_900_000, "1 GB"), (8e10, "80 GB")])
def test_sizes_are_decimal(value, text):
    assert format_bytes(value) == text
