import io
import sys

import pytest

from fullpipe.training.data.preview import preview
from fullpipe.training.options import TrainOptions
from tests.data.templates import THINKING, answer, user, using
from tests.data.tools import save
from tests.oracle import tiny


@pytest.mark.parametrize(("encoding", "marks"), [("utf-8", "⟦{}⟧"), ("ascii", "[[[{}]]]")])
def test_each_sequence_of_a_chat_is_shown_in_marks_that_stdout_has(tmp_path, monkeypatch, encoding, marks):
    using(THINKING).save_pretrained(tmp_path / "model")
    tiny(blocks=2, vocab_size=300).save_pretrained(tmp_path / "model")
    chat = [turn for n in range(4) for turn in (user("Où?"), answer(f"A{n}", reasoning_content=f"R{n}"))]
    data = save(tmp_path, [{"messages": chat[:4]}, *[{"messages": chat[4:6]}] * 2, {"messages": chat[6:]}])
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), encoding))
    preview(TrainOptions(str(tmp_path / "model"), (data,), tmp_path / "out", cache=tmp_path / "cache"))
    output = stdout.buffer.getvalue().decode(encoding)
    assert [output.count(marks.format(f"R{n}</think>A{n}<|end|>")) for n in range(4)] == [1, 1, 2, 0]
    assert "line 1, sequence 2 of 2" in output and "4 rows" in output
