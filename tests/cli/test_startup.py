"""What a command does before it imports torch: its first line, its help, and the refusals that need no model."""

import json
import shlex
import subprocess
import sys

import pytest

# Runs each command in a fork, until it ends, imports torch or transformers, or starts a rank that would.
SCRIPT = """
import io, json, os, subprocess, sys
import fullpipe.cli

def end(how):
    os.write(results, (json.dumps([how, out.getvalue(), err.getvalue()]) + "\\n").encode())
    os._exit(0)

class Finder:
    def find_spec(self, name, *_):
        if name in ("torch", "transformers"):
            end("torch")

assert not {"torch", "transformers"} & sys.modules.keys()
sys.meta_path.insert(0, Finder())
subprocess.Popen.__init__ = lambda *args, **kwargs: end("torch")
for arguments, environment in json.load(sys.stdin):
    if not os.fork():
        os.environ.update(environment)
        results = os.dup(1)
        sys.stdout, sys.stderr = out, err = io.StringIO(), io.StringIO()
        try:
            fullpipe.cli.app(arguments, prog_name="fullpipe")
        except SystemExit as error:
            end(error.code)
        finally:
            end("an exception")
    os.wait()
"""
TRAIN = "train --model a/b --data book.txt --out run"
# For each command, whether its first line goes to standard output, and how it starts.
FIRST_LINES = {
    f"{TRAIN} --pp 2": (True, "training a/b on 2 ranks"),
    f"{TRAIN} --layout auto": (True, "choosing a layout for a/b"),
    f"{TRAIN} --preview": (True, "previewing the data for a/b"),
    "check --model a/b --pp 2": (False, "checking a tiny copy of a/b on 2 ranks"),
    "check --model a/b --layout auto": (False, "checking a tiny copy of a/b"),
    "plan --model a/b --json": (False, "planning a/b on h100"),
    "plan --model a/b --device local": (False, "planning a/b on this machine"),
    "export full --out model": (True, "exporting full to model"),
    "generate --model a/b --prompt Hello": (False, "answering 1 prompt with a/b on 1 rank"),
    "serve --model a/b --port 0": (False, "starting a server for a/b on 1 rank"),
}
REFUSALS = {
    "train --model a/b --out run": "--data is missing",
    "train --job bad.toml": "steps = 'many' is not valid",
    "train --job none.toml": "none.toml",
    "train --model ./none --data book.txt --out run": "the folder ./none does not exist",
    "train --model none.json --data book.txt --out run": "the file none.json does not exist",
    f"{TRAIN} --eval-data none.txt": "none.txt does not exist",
    f"{TRAIN} --chat-template none.jinja": "none.jinja does not exist",
    f"{TRAIN} --batch-size 0": "--batch-size 0",
    f"{TRAIN} --resume --force": "contradict",
    f"{TRAIN} --schedule zvb": "did you mean 'zbv'",
    f"{TRAIN} --schedule 1f1b --chunks 2": "does not fit the schedule",
    f"{TRAIN} --pp 2 --schedule none.csv": "none.csv does not exist",
    f"{TRAIN} --pp 2 --schedule none.py:order": "none.py does not exist",
    f"{TRAIN} --pp 2 --schedule 1f1b --partition 1,2,3": "has 3 stages",
    f"{TRAIN} --pp 2 --partition 3,-1": "0 or more each",
    f"{TRAIN} --pp 1000": "too many",
    "check --model ./none": "does not exist",
    "check --model a/b --schedule zvb": "unknown schedule",
    "plan --model ./none": "does not exist",
    "plan --model a/b --gpus 8 --pp 3": "multiple of 3",
    "plan --model a/b --data none.txt": "none.txt does not exist",
    "plan --model a/b --schedule none.csv": "none.csv does not exist",
    "plan --model a/b --reshard --no-fsdp": "a way to run FSDP",
    "plan --model a/b --compare 1,2 --compare 1,1,1": "differ in their number of stages",
    "plan --model a/b --data book.txt --objective dpo --batch-size 3": "make it even",
    "export none --out model": "none does not exist",
    "export full --out full": "is not empty",
    "export full --out model --dtype int8": "is not supported",
    "generate --model a/b --prompts none.txt": "none.txt does not exist",
    "generate --model a/b --prompt Hello --adapter ./none": "./none does not exist",
    "generate --model a/b --prompt Hello --quantize nf4 --tp 2": "4-bit",
    "serve --model ./none --port 0": "./none does not exist",
    "serve --model a/b --port 70000": "--port 70000",
}


@pytest.fixture
def run(tmp_path):
    """Returns a function that runs commands, and gives for each how it ended, its stdout and its stderr."""
    (tmp_path / "book.txt").write_text("Some text.")
    (tmp_path / "bad.toml").write_text("steps = 'many'")
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "file").touch()

    def run_all(commands, **environment):
        cases = json.dumps([(shlex.split(command), environment) for command in commands])
        done = subprocess.run([sys.executable, "-c", SCRIPT], input=cases, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return dict(zip(commands, map(json.loads, done.stdout.splitlines()), strict=True))

    return run_all


def test_one_line_comes_before_torch(run):
    for command, (how, out, err) in run(FIRST_LINES).items():
        on_stdout, start = FIRST_LINES[command]
        line = f"{start}; importing torch and transformers ...\n"
        assert (how, out, err) == ("torch", line * on_stdout, line * (not on_stdout)), command


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_first_of_another_launchers_ranks_prints_it(run, rank):
    commands = [TRAIN, "check --model a/b", "generate --model a/b --prompt Hello", "serve --model a/b --port 0"]
    for command, (how, out, err) in run(commands, RANK=str(rank), WORLD_SIZE="2").items():
        assert how == "torch" and (out + err).count("on 2 ranks") == len((out + err).splitlines()) == 1 - rank, command


def test_a_large_simulation_says_what_it_does_beside_its_json(run):
    ((how, out, err),) = run(["simulate --schedule 1f1b --pp 8 --json"]).values()
    assert how == 0 and json.loads(out) and err.startswith("simulating 1f1b with ")


def test_help_and_the_version_import_no_torch(run):
    commands = ["train", "check", "plan", "export", "generate", "serve", "simulate", ""]
    for command, (how, out, _) in run(["--version", *(f"{command} --help" for command in commands)]).items():
        assert how == 0 and "fullpipe" in out, command


def test_a_refusal_that_needs_no_model_is_one_line_and_imports_no_torch(run):
    for command, (how, out, err) in run(REFUSALS).items():
        assert (how, out, len(err.splitlines())) == (2, "", 1) and REFUSALS[command] in err, (command, err)
