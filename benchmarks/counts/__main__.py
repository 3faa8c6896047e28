"""Counts on the null GPU, and prints one table: `python -m benchmarks.counts [SUBJECT ...]` with torch's CUDA build."""

import argparse
import importlib
import pkgutil
from collections import Counter

from benchmarks.counts import subjects
from tests import null_gpu

_MOST_PARTS = 15


def main():
    names = [module.name for module in pkgutil.iter_modules(subjects.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description="Count what the CUDA path does.")
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=f"count only these, of {', '.join(names)}")
    parser.add_argument("--parts", action="store_true", help="list each figure's largest parts, such as kernels")
    args = parser.parse_args()
    if unknown := set(args.subjects) - set(names):
        parser.error(f"there is no subject {min(unknown)}; choose from {', '.join(names)}")
    null_gpu.install()
    print("| Subject | Count | Value | Goal |\n| --- | --- | --- | --- |", flush=True)
    for name in args.subjects or names:
        for figure in importlib.import_module(f"{subjects.__name__}.{name}").count():
            _print_row(name, figure.what, _quantity(figure.value, figure.unit), _verdict(figure))
            for part, value in (+Counter(figure.parts)).most_common(_MOST_PARTS) if args.parts else ():
                _print_row("", f"`{part}`", _quantity(value, figure.unit), "")


def _print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def _quantity(value, unit):
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return number + unit if unit in ("", "%") else f"{number} {unit}"


def _verdict(figure):
    if figure.at_most is None:
        return ""
    return f"{_quantity(figure.at_most, figure.unit)}: {'met' if abs(figure.value) <= figure.at_most else 'MISSED'}"


if __name__ == "__main__":
    main()
