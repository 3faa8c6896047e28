"""Shared prefixes in the commands: what they show, what the planner is told, and what is learned."""

import json
from collections import Counter
from random import Random

import pytest
import torch
from typer.testing import CliRunner

from fullpipe.cli import app
from fullpipe.cli.planned import train_options
from fullpipe.data.batches import SequenceCosts, iter_batches, partition_by_cost
from fullpipe.data.prefixes import estimate_prefix_share
from fullpipe.data.preparing import prepare_corpus
from fullpipe.training.data.statistics import data_hints
from tests.cli.test_check import run_here
from tests.data.tools import prepared
from tests.training.jobs import arguments, assert_same_run, metrics, weights, write_inputs
from tests.training.tiny import byte_tokenizer

SYSTEM = "You call tools, and never guess what they return. " * 2


def text(random, length):
    return "".join(random.choices("abcdefgh", k=length))


def rollouts(groups, size, system=SYSTEM):
    random = Random(0)
    prompts = [f"{system}{index}{text(random, 40)}" for index in range(groups)]
    return [
        {"prompt": p, "completion": f"{n}{text(random, random.randint(5, 20))}"} for p in prompts for n in range(size)
    ]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("inputs"), positions=256)
    rows = rollouts(8, 2)
    pairs = [{"prompt": a["prompt"], "chosen": a["completion"], "rejected": b["completion"]}
             for a, b in zip(rows[::2], rows[1::2], strict=True)]  # fmt: skip
    for name, records in (("sft", rows), ("pairs", pairs)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def train(ranks, inputs, out, objective, flags=""):
    data = inputs / ("sft.jsonl" if objective == "sft" else "pairs.jsonl")
    words = arguments(inputs, out, f"--data {data} --objective {objective} --lr 1e-4 {flags}")
    return ranks.run(run_here, *words, command="train")[0]


@pytest.mark.sweep
@pytest.mark.every_case
@pytest.mark.parametrize("objective", ["sft", "dpo", "kto", "reward"])
def test_a_run_learns_the_same_and_says_what_it_saves(ranks, inputs, tmp_path, objective):
    on, off = (
        train(ranks(2), inputs, tmp_path / name, objective, f"--pp 2 --steps 3 {flag}")
        for name, flag in (("on", ""), ("off", "--no-share-prefixes"))
    )
    assert "repeat a prefix of another row, and are computed once" in on[1] and "  shared " in on[1]
    assert "under --no-share-prefixes are computed for each" in off[1] and "  shared " not in off[1]
    for shared, plain in zip(metrics(tmp_path / "on"), metrics(tmp_path / "off"), strict=True):
        assert shared["shared_tokens"] > 0.4 * shared["real_tokens"] and not plain["shared_tokens"]
        for key in ("loss", "grad_norm", "real_tokens", "labelled_tokens"):
            assert shared[key] == pytest.approx(plain[key], rel=1e-3)
    torch.testing.assert_close(weights(tmp_path / "on"), weights(tmp_path / "off"), rtol=0, atol=1e-4)


@pytest.mark.sweep
def test_a_resumed_run_is_bit_equal(ranks, inputs, tmp_path):
    for out, flags in (("whole", "--steps 3"), ("part", "--steps 1 --save-every 1"), ("part", "--steps 3 --resume")):
        train(ranks(2), inputs, tmp_path / out, "sft", f"--dp 2 {flags}")
    assert_same_run(tmp_path / "part", tmp_path / "whole")
    assert all(line["shared_tokens"] for line in metrics(tmp_path / "part"))


def command(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_preview_shows_the_share(inputs, tmp_path):
    output = command("train", *arguments(inputs, tmp_path, f"--data {inputs / 'sft.jsonl'} --preview"))
    assert "% of a step's tokens repeat a prefix of another row" in output


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "objective"), [("sft", "sft"), ("pairs", "dpo")])
def test_the_planner_takes_the_share_from_the_data(inputs, monkeypatch, tmp_path, name, objective):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = f"--model {inputs / 'model'} --pp 2 --json --data {inputs / name}.jsonl --objective {objective}".split()
    on, off = (json.loads(command("plan", *flags, *more)) for more in ([], ["--no-share-prefixes"]))
    assert 0.5 < on["job"]["prefix_share"] < 0.8 and not off["job"]["prefix_share"]
    assert on["job"]["seq_len"] <= 256 and on["job"]["labelled_share"] == off["job"]["labelled_share"] < 0.2
    assert on["mfu"] * on["step_seconds"] < 0.5 * off["mfu"] * off["step_seconds"]


@pytest.mark.sweep
def test_a_run_keeps_no_more_memory_for_prefixes_than_its_plan_did(inputs, tmp_path):
    corpus = prepare_corpus(str(inputs / "sft.jsonl"), byte_tokenizer(), 256, cache=inputs / "cache")[0]
    for planned in (0.0, 0.25):
        flags = f"--model {inputs / 'model'} --gpus 1 --prefix-share {planned} --out {tmp_path / 'plan.json'} --force"
        command("plan", *flags.split())
        options = train_options(tmp_path / "plan.json", data=("sft.jsonl",), out=tmp_path)
        assert data_hints(options, corpus)["prefix_share"] == planned


def test_the_estimate_counts_what_one_replicas_rows_repeat(tmp_path):
    rows = [{"prompt": "p" * 60, "completion": f"{index:02}" + "c" * 37} for index in range(10, 90, 10)]
    corpus = prepared(tmp_path, rows, seq_len=128, pack=False)[0]
    length = len(corpus[0])
    assert estimate_prefix_share(corpus, 8, 1, 0) == pytest.approx(7 * 60 / (8 * length), abs=0.01)
    assert estimate_prefix_share(corpus, 8, 4, 0) == pytest.approx(60 / (2 * length), abs=0.01)
    assert estimate_prefix_share(corpus, 8, 8, 0) == 0


def test_a_groups_rows_go_to_one_replica_and_the_step_keeps_its_rows(tmp_path):
    corpus = prepared(tmp_path, rollouts(4, 3), seq_len=256, pack=False)[0]

    def prompts(replica, keeps_kin):
        options = {"replica": replica, "replicas": 2, "prices": SequenceCosts(1, 0, 0), "keeps_kin": keeps_kin}
        ((part,),) = iter_batches(corpus, 12, seed=0, stop=12, **options)
        return Counter(tuple(row[: len(SYSTEM) + 20].tolist()) for row in part["input_ids"])

    assert [sorted(prompts(replica, True).values()) for replica in (0, 1)] == [[3, 3], [3, 3]]
    assert prompts(0, True) + prompts(1, True) == prompts(0, False) + prompts(1, False)
    assert len(prompts(0, False)) > 2


def test_a_group_is_divided_only_where_no_replica_has_room_for_it():
    assert partition_by_cost([1] * 6, 2, [[0, 1], [2, 3], [4, 5]]) == [[0, 1, 4], [2, 3, 5]]
