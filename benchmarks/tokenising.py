"""Time the tokenising of chats on one core and on all of them."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.timing import positive, print_table, ratios, spread

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RUN = """
import os, sys, time, pathlib
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
from fullpipe.data.preparing import prepare_corpus
from fullpipe.data.tokenizer import load_tokenizer
tokenizer, start = load_tokenizer(sys.argv[2]), time.perf_counter()
prepare_corpus(sys.argv[3], tokenizer, 2048, cache=pathlib.Path(sys.argv[4]))
print(time.perf_counter() - start)
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tokenising", description=__doc__)
    parser.add_argument("--chats", type=positive, default=8000)
    parser.add_argument("--rounds", type=positive, default=3)
    args, chance = parser.parse_args(), random.Random(0)
    words = json.__doc__.split()
    seconds: dict[int, list[float]] = {cores: [] for cores in (1, len(os.sched_getaffinity(0)))}
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "chats.jsonl")).open("w") as file:
            for _ in range(args.chats):
                roles = ["user", "assistant"] * 3
                turns = [{"role": role, "content": " ".join(chance.choices(words, k=40))} for role in roles]
                print(json.dumps({"messages": turns}), file=file)
        for turn in range(args.rounds):
            for cores, own in seconds.items():
                command = [sys.executable, "-c", _RUN, str(cores), _MODEL, str(path), f"{folder}/{turn}-{cores}"]
                own.append(float(subprocess.check_output(command)))
        print(f"{args.chats:,} chats of six turns, {path.stat().st_size / 1e6:.0f} MB")
    rows = [(str(n), f"{median(own):.1f}", spread(ratios(seconds[1], own), ".2f")) for n, own in seconds.items()]
    print_table(("Cores", "Seconds", "Times as fast as one"), rows)


if __name__ == "__main__":
    main()
