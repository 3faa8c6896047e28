"""Peak memory of tokenising a file and reading a whole pass: python -m benchmarks.data_memory [MEGABYTES ...]"""

import argparse
import json
import multiprocessing
import random
import resource
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# Long words make few tokens, so that a gigabyte takes minutes.
WORDS = ["".join(random.Random(seed).choices(string.ascii_lowercase, k=15)) for seed in range(1000)]
FORMATS = {"txt": ("", "{}\n", ""), "jsonl": ("", '{{"text": {}}}\n', ""), "json": ("[", '{{"text": {}}},', "{}]")}


def write(path: Path, megabytes: int) -> None:
    generator = random.Random(0)
    start, row, end = FORMATS[path.suffix[1:]]
    rows = [row.format(json.dumps(" ".join(generator.choices(WORDS, k=20 + n % 200)))) for n in range(1000)]
    with path.open("w") as file:
        written = file.write(start)
        while written < megabytes * 1e6:
            written += file.write(generator.choice(rows))
        file.write(end)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(path: Path) -> str:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from fullpipe.data.batches import iter_batches
    from fullpipe.data.preparing import prepare_corpus

    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", "</s>", *WORDS])}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    before, started = peak_megabytes(), time.perf_counter()
    corpus, _ = prepare_corpus(str(path), tokenizer, 2048, cache=path.parent / "cache")
    seconds, prepared = time.perf_counter() - started, peak_megabytes()
    for _ in iter_batches(corpus, 8, seed=0, stop=len(corpus)):
        pass
    tokens = corpus.fingerprint["tokens"]
    return f"{tokens:,} | {seconds:.1f} | {before:.0f} | {prepared:.0f} | {peak_megabytes():.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["txt", "json"])
    options = parser.parse_args()
    print("| File | Tokens | Seconds | Peak MB: imports | tokenised | after a pass |\n" + "| --- " * 6 + "|")
    for kind in options.formats:
        for megabytes in options.megabytes:
            spawn = multiprocessing.get_context("spawn")  # a fresh process has a fresh peak
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
                path = Path(folder) / f"data.{kind}"
                write(path, megabytes)
                print(f"| {megabytes} MB .{kind} | {pool.submit(measure, path).result()} |", flush=True)


if __name__ == "__main__":
    main()
