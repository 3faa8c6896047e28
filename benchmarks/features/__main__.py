"""Time each feature beside what a user would otherwise use, and print one table."""

import argparse
import re
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.features import checkpoints, generation, merging, serving, tokenising, training
from benchmarks.features.contest import HEADER, run_contest
from benchmarks.features.inputs import Inputs
from benchmarks.timing import hide_gpus, positive, print_table

SUBJECTS = (training, tokenising, checkpoints, merging, generation, serving)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regex, on names such as 'DPO command large'")
    parser.add_argument("--rounds", type=positive, default=1, help="runs of each entrant")
    parser.add_argument("--sizes", nargs="+", choices=("tiny", "small", "large"), default=["small", "large"])
    parser.add_argument("--every-setting", action="store_true", help="also run the peers' slower settings")
    args = parser.parse_args()
    hide_gpus()
    wanted, table = re.compile(args.only, re.IGNORECASE), []
    with TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder))
        contests = [
            contest for subject in SUBJECTS for size in args.sizes for contest in subject.contests(inputs, size)
        ]
        for contest in contests:
            rows = [row for row in contest.rows if wanted.search(f"{row.feature} {row.interface} {contest.size}")]
            table += run_contest(contest, rows, args.rounds, args.every_setting) if rows else []
    if not table:
        parser.error(f"no row's name matches {args.only!r}")
    print_table(HEADER, table)


if __name__ == "__main__":
    main()
