"""`fullpipe.load_batches` gives a script what `fullpipe train` takes."""

import pytest
import torch

import fullpipe
from tests.cli.test_check import run_here
from tests.data.tools import save
from tests.oracle import gather, tiny
from tests.training.jobs import arguments, metrics, write_inputs
from tests.training.tiny import byte_tokenizer


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("inputs"))
    save(folder, [{"prompt": f"{n} plus {n}:", "completion": f" {2 * n}"} for n in range(30)])
    (folder / "pairs").mkdir()
    save(folder / "pairs", [{"prompt": f"{n}:", "chosen": " yes" * (n % 3 + 1), "rejected": " no"} for n in range(9)])
    return folder


def mean_loss(log_probs, rows):
    return -log_probs.sum() / rows["step_labels"]


def own_loop(inputs, layout, objective):
    pipe = fullpipe.Pipeline(inputs / "model", microbatches=2, **layout)
    data = [inputs / "book.txt", inputs / "rows.jsonl"]
    options = {"steps": 5, "seed": 3, "data_weights": [0.25, 0.75], "cache": inputs / "cache"}
    batches = fullpipe.load_batches(pipe, data, 5, for_objective=bool(objective), **options)
    later = fullpipe.load_batches(pipe, data, 5, for_objective=bool(objective), start=3, **options)
    assert (len(batches), len(later)) == (5, 2)
    torch.testing.assert_close(list(batches)[3:], list(later))
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-2, weight_decay=0)
    return [record.loss for record in pipe.fit(batches, optimizer, 1.0, objective=objective)]


@pytest.mark.sweep
def test_a_script_gets_the_losses_of_the_command_in_any_layout(ranks, inputs, tmp_path):
    data = f"--data {inputs / 'book.txt'} --data {inputs / 'rows.jsonl'}"
    flags = arguments(inputs, tmp_path, f"{data} --data-weights 1,3 --steps 5 --seed 3 --batch-size 5")
    code, output = ranks(2).run(run_here, *flags, command="train")[0]
    assert code == 0 and "rows.jsonl is 75.0% of the mix" in output, output
    expected = pytest.approx([line["loss"] for line in metrics(tmp_path)], rel=1e-5)
    assert ranks(2).run(own_loop, inputs, {"pp": 2}, None)[0] == expected
    code, output = ranks(2).run(run_here, *flags, "--no-pack", f"--out={tmp_path / 'rows'}", command="train")[0]
    unpacked = pytest.approx([line["loss"] for line in metrics(tmp_path / "rows")], rel=1e-5)
    assert ranks(2).run(own_loop, inputs, {"dp": 2}, mean_loss)[0] == unpacked != expected.expected
    code, output = ranks(2).run(run_here, *flags, "--resume", "--data-weights=1,2", command="train")[0]
    assert code == 2 and "--data-weights was 1/4,3/4 and is now 1/3,2/3" in output, output


def pairs_of(inputs):
    pipe = fullpipe.Pipeline(inputs / "model", dp=2, microbatches=2)
    steps = list(fullpipe.load_batches(pipe, inputs / "pairs", 5, pairs=True, cache=inputs / "cache"))
    assert [{int(part["step_size"]) for part in step} for step in steps] == [{5}, {4}]
    labels = sum(gather(sum(int((part["labels"] != -100).sum()) for part in steps[0])))
    assert labels == steps[0][0]["step_labels"]
    rows = [row[row != -100] for step in steps for part in step for row in part["labels"]]
    return [byte_tokenizer().decode(row)[:3] for row in rows]


def test_pairs_are_dealt_whole_with_the_chosen_row_first(ranks, inputs):
    first, second = ranks(2).run(pairs_of, inputs)
    assert first + second == [" ye", " no"] * 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": None}, "pass its tokenizer"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"epochs": "2"}, "epochs='2' must be a number"),
        ({"data_weights": 3}, "a list of numbers"),
        ({"start": -1}, "start=-1"),
        ({"steps": 1, "epochs": 1}, "contradict"),
        ({"data_weights": [1, 2]}, "2 number.s. for 1 source"),
        ({"data_weights": [1], "seed": None}, "stored order"),
    ],
)
def test_bad_arguments_are_refused(inputs, options, message):
    pipe, given = fullpipe.Pipeline(tiny(blocks=1, vocab_size=257)), {"tokenizer": byte_tokenizer(), "seq_len": 16}
    assert len(fullpipe.load_batches(pipe, inputs / "book.txt", cache=inputs / "cache", **given)) > 1
    with pytest.raises(fullpipe.FullpipeError, match=message):
        fullpipe.load_batches(pipe, inputs / "book.txt", cache=inputs / "cache", **given | options)
