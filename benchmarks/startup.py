"""How soon each command prints its first line, and how long `fullpipe plan` takes beyond its imports.

`python -m benchmarks.startup lines` and `python -m benchmarks.startup plans [CASE ...]`. Every run is a fresh process.
A plan's time is given as a multiple of the time to import transformers' Llama, so that machines can be compared.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = {
    "--version": "--version",
    "train --help": "train --help",
    "train": f"train --model {SMOL} --data chats.jsonl --out run --force --pp 2",
    "train --layout auto": f"train --model {SMOL} --data chats.jsonl --out run --force --layout auto",
    "check": f"check --model {SMOL} --pp 2",
    "plan": "plan --model llama3-8b",
    "export": "export . --out model",
    "generate": f"generate --model {SMOL} --prompt Hello",
    "serve": f"serve --model {SMOL} --port 0",
    "simulate": "simulate",
    "simulate --pp 16": "simulate --pp 16 --microbatches 64",
}
# A name that ends in .json is the default config of that type of transformers.
PLANS = {
    "smol": SMOL,
    "smol-data": f"{SMOL} --data chats.jsonl",
    "8b": "llama3-8b",
    "70b": "llama3-70b",
    "70b-qlora": "llama3-70b --device rtx4090 --gpus 4 --lora-rank 16 --seq-len 2048",
    "70b-512": "llama3-70b --gpus 512 --seq-len 8192 --batch-size 512",
    "405b": "llama3-405b",
    "405b-8192": "llama3-405b --gpus 8192 --seq-len 8192 --batch-size 2048",
    "1t": "gpt-1t",
    "1t-3072": "gpt-1t --device a100 --gpus 3072 --seq-len 2048 --batch-size 3072",
    "v3": "deepseek-v3",
    "v3-2048": "deepseek-v3 --gpus 2048 --seq-len 4096 --batch-size 4096",
    "qwen": "qwen3-235b-a22b",
    "qwen-256": "qwen3-235b-a22b --gpus 256 --seq-len 4096 --batch-size 2048",
    **{kind: f"{kind}.json" for kind in ("gpt_oss", "nemotron_h", "jamba", "qwen3_next", "deepseek_v4")},
}
_IMPORT_LLAMA = "from transformers.models.llama import modeling_llama"
_TIMED_PLAN = f"""
import gc, os, sys, time
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(200_000)
import fullpipe.cli, fullpipe.profiling.planning
{_IMPORT_LLAMA}
if (model := sys.argv[1]).endswith(".json"):
    import transformers
    transformers.AutoConfig.for_model(model.removesuffix(".json")).to_json_file(model)
start = time.perf_counter()
fullpipe.cli.app(["plan", "--json", "--model", *sys.argv[1:]], standalone_mode=False)
print(time.perf_counter() - start)
"""
_TIMED_IMPORT = f"import time; start = time.perf_counter(); {_IMPORT_LLAMA}; print(time.perf_counter() - start)"


def first_line_seconds(command: str, folder: str) -> float:
    """Returns the time from starting a command to its first line on either stream, and then ends it."""
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "fullpipe", *command.split()]
    with subprocess.Popen(
        arguments, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as process:
        line = next(line for line in process.stdout if line.strip())
        seconds = time.perf_counter() - start
        os.killpg(process.pid, signal.SIGKILL)
    assert not line.startswith((b"error", b"Traceback")), line
    return seconds


def _output_lines(script: str, arguments: list[str], folder: str) -> list[str]:
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def print_first_lines(rounds: int, folder: str) -> None:
    print("| Command | First line, s |\n| --- | --- |")
    for name, command in COMMANDS.items():
        print(f"| `{name}` | {median(first_line_seconds(command, folder) for _ in range(rounds)):.2f} |", flush=True)


def print_plan_times(cases: list[str], rounds: int, folder: str) -> None:
    unit = median(float(_output_lines(_TIMED_IMPORT, [], folder)[-1]) for _ in range(3))
    print(f"Importing Llama takes {unit:.2f} s.\n")
    print("| `fullpipe plan --model` | Seconds | Imports of Llama | Step, s |\n| --- | --- | --- | --- |")
    for flags in map(PLANS.__getitem__, cases):
        runs = [_output_lines(_TIMED_PLAN, flags.split(), folder) for _ in range(rounds)]
        seconds, plan = median(float(lines[-1]) for lines in runs), json.loads(runs[0][0])
        step = f"{plan['step_seconds']:.3g}" if plan["fits"] else "does not fit"
        print(f"| `{flags}` | {seconds:.1f} | {seconds / unit:.1f} | {step} |", flush=True)


def _write_chats(path: Path) -> None:
    def chat(index: int) -> dict:
        turns = (
            ("user", f"Count up from {index}."),
            ("assistant", " ".join(map(str, range(index, index + index % 90 + 9)))),
        )
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    path.write_text("".join(json.dumps(chat(index)) + "\n" for index in range(500)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("lines", "plans"))
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(PLANS)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        _write_chats(Path(folder) / "chats.jsonl")
        if arguments.what == "lines":
            print_first_lines(arguments.rounds, folder)
        else:
            print_plan_times(arguments.cases or list(PLANS), arguments.rounds, folder)


if __name__ == "__main__":
    main()
