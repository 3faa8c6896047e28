"""`fullpipe generate`"""

import json
import os
import subprocess
import sys
import tempfile

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from fullpipe.cli import app
from tests.cli.test_check import run_here
from tests.serving.models import POSITIONS, Tiny, user
from tests.serving.test_loading import save_adapter


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("model"))


def generate_here(*arguments):
    """The exit code, the messages and the records of one of the ranks."""
    saved = os.dup(1)
    with tempfile.TemporaryFile() as out:
        os.dup2(out.fileno(), 1)
        try:
            code, messages = run_here(*map(str, arguments), command="generate")
        finally:
            os.dup2(saved, 1)
            os.close(saved)
        out.seek(0)
        return code, messages, [json.loads(line) for line in out]


@pytest.fixture
def generate(ranks, tiny):
    def run(*flags, model=tiny.folder):
        first, second = ranks(2).run(generate_here, "--model", model, "--max-new-tokens", 12, *flags)
        assert second[0] == first[0] and second[2] == []
        return first

    return run


@pytest.mark.sweep
def test_standard_input_gives_json_lines_and_nothing_else(tiny):
    rows = [{"id": "x", "prompt": "long" * 200}, {"messages": user("hi")}, {"prompt": "a"}]
    command = [sys.executable, "-m", "fullpipe", "generate", "--model", tiny.folder, "--pp=2", "--max-new-tokens=6"]
    done = subprocess.run(command, input="\n".join(map(json.dumps, rows)), capture_output=True, text=True, timeout=120)
    first, *progress = done.stderr.splitlines()
    assert done.returncode == 0 and all(line.endswith(" so far") for line in progress), done.stderr
    assert first.startswith("answering 3 prompts")
    for index, (row, line) in enumerate(zip(rows, done.stdout.splitlines(), strict=True)):
        prompt = row.get("prompt") or row["messages"]
        answer = {"text": tiny.text(prompt, 6), "tokens": tiny.tokens(prompt, 6), "finish_reason": "length"}
        assert json.loads(line).items() >= (row | answer | {"index": index}).items()


def test_chat_and_stops(generate, tiny):
    one, two = tiny.text(user("one"), 12), tiny.text(user("two"), 12)
    token = tiny.tokenizer.encode(two)[3]
    _, _, records = generate("--chat", "--prompt", "one", "--prompt", "two", "--stop", one[5:7], "--stop-token", token)
    expected = [text.split(two[3])[0].split(one[5:7])[0] for text in (one, two)]
    assert [(record["text"], record["finish_reason"]) for record in records] == [(text, "stop") for text in expected]


def test_a_seed_repeats_samples_which_differ_by_prompt(generate):
    first, again, *others = (
        [record["text"] for record in generate("--prompt=a", "--prompt=a", "--temperature=2", *flags)[2]]
        for flags in (["--seed=1"], ["--seed=1", "--microbatches=1"], ["--seed=2"], [], [])
    )
    assert first == again and len({text for texts in (first, *others) for text in texts}) == 8


@pytest.mark.parametrize("layout", ["--pp=2", "--tp=2"])
def test_an_adapter_as_the_model_or_beside_it(generate, tiny, tmp_path, layout):
    expected = tiny.tokens("abc", 12, save_adapter(tiny.folder, tmp_path))
    assert expected != tiny.tokens("abc", 12)
    assert generate("--prompt=abc", layout, model=tmp_path)[2][0]["tokens"] == expected
    assert generate("--prompt=abc", layout, "--adapter", tmp_path)[2][0]["tokens"] == expected


def train_here(*arguments):
    return run_here(*map(str, arguments), command="train")


@pytest.mark.sweep
def test_what_train_writes_under_lora_is_a_model(generate, ranks, tiny, tmp_path):
    (tmp_path / "book.txt").write_text("abcdefg" * 100)
    places = ["--model", tiny.folder, "--data", tmp_path / "book.txt", "--out", tmp_path / "run", "--cache", tmp_path]
    flags = ["--lora-rank=2", "--steps=3", "--lr=0.05", "--seq-len=16", "--schedule=1f1b", "--microbatches=2"]
    code, messages = ranks(2).run(train_here, *places, *flags)[0]
    assert code == 0, messages
    trained = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny.folder), tmp_path / "run/model")
    [record] = generate("--prompt=abc", model=tmp_path / "run/model")[2]
    assert record["tokens"] == tiny.tokens("abc", 12, trained) != tiny.tokens("abc", 12)


def test_a_prompt_that_is_too_long_is_named_before_any_answer(generate):
    code, message, records = generate("--prompt=a", "--prompt", "a" * POSITIONS)
    assert (code, records) == (2, []) and "--prompt number 2: " in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "standard input holds no prompt"),
        (["--prompt="], "empty"),
        (["--prompt=a", "--top-k=5"], "add --temperature"),
        (["--prompt=a", "--max-new-tokens=0"], "--max-new-tokens 0"),
        (["--prompt=a", "--stop="], "--stop ''"),
        (["--prompts=absent.txt"], "does not exist"),
    ],
)
def test_refusals_before_any_rank(flags, message):
    result = CliRunner().invoke(app, ["generate", "--model=m", *flags])
    assert result.exit_code == 2 and message in result.stderr and not result.stdout


@pytest.mark.parametrize("command", ["generate", "serve"])
def test_help_shows_an_example_without_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "fullpipe", command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=60)
    assert f"Example: fullpipe {command}" in done.stdout and " torch\n" not in done.stderr
