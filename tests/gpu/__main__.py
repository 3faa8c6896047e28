"""Runs this folder's tests side by side, since most of their time goes to starting ranks and compiling, on the host.

With arguments, it is one pytest that takes them. It needs no pytest-xdist, which a GPU machine may lack.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
PYTEST = [sys.executable, "-m", "pytest", "-ra", "-W", "ignore:Unknown config option:pytest.PytestConfigWarning"]
SECONDS_ON_A_GPU = 285  # the benchmarks get the rest of ten minutes
PARITY_PARTS = ("not ranks1 and not ranks2", "ranks2", "ranks1 and packed", "ranks1 and not packed")


def run_part(arguments, deadline):
    """Prints one pytest's whole output, and returns whether it passed. At the deadline it is interrupted."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "output").open("w+") as output:
        command = [*PYTEST, "-q", "--durations=3", f"--basetemp={scratch}/tests", *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output, stdin=subprocess.DEVNULL)
        for stop in (signal.SIGINT, signal.SIGKILL):
            try:
                process.wait(deadline and max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.send_signal(stop)
                deadline = time.monotonic() + 10  # to report what did run
        process.wait()
        output.seek(0)
        print(f"\n===== {' '.join(arguments)}\n{output.read()}", flush=True)
    return process.returncode == 0


def main():
    if sys.argv[1:]:
        return subprocess.call([*PYTEST, FOLDER, *sys.argv[1:]])
    parts = [[str(FOLDER / "test_parity.py"), "-k", part] for part in PARITY_PARTS]
    parts += [[str(path)] for path in sorted(FOLDER.glob("test_*.py")) if path.name != "test_parity.py"]
    on_gpu = os.environ.get("FULLPIPE_TEST_DEVICE", "cuda") == "cuda"
    deadline = time.monotonic() + SECONDS_ON_A_GPU if on_gpu else None
    with ThreadPoolExecutor(max(1, os.cpu_count() * 3 // 4)) as pool:
        passed = list(pool.map(lambda part: run_part(part, deadline), parts))
    for part, has_passed in zip(parts, passed, strict=True):
        print("passed:" if has_passed else "FAILED or out of time:", *part)
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
