"""A kernel's trial, its verdict, and the cache of verdicts."""

import math
import os
import threading
import time

import pytest
import torch

from fullpipe.kernel_guard import Kernel, assert_matches, trial, verdicts
from fullpipe.kernel_guard.compare import KernelMismatchError
from tests.kernel_guard import trials

CPU = torch.device("cpu")
RUN_IN_CHILD = trial.run_in_child


@pytest.fixture(autouse=True)
def new_process(monkeypatch, tmp_path):
    """Gives an empty cache and trials in this process. Returns a function that forgets what a new process would."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(trial, "run_in_child", trial.run_here)

    def restart():
        monkeypatch.setattr(verdicts, "VERDICTS", verdicts.Verdicts())

    restart()
    return restart


def kernel(function, *arguments):
    return Kernel("the fast norm", "norms run unfused", function, arguments)


def runs(log):
    return len(log.read_text().split())


@pytest.mark.parametrize("actual", [[1.0, 1.1], [1.0, math.nan], [math.inf, 1.0], [1.0], [[1.0, 1.0]]])
def test_a_wrong_value_or_shape_is_a_mismatch(actual):
    with pytest.raises(KernelMismatchError, match=r"^the output "):
        assert_matches("the output", torch.tensor(actual), torch.ones(2), 1e-2)


def test_zeros_match_only_zeros():
    assert_matches("the output", torch.zeros(2), torch.zeros(2), 1e-2)
    with pytest.raises(KernelMismatchError):
        assert_matches("the output", torch.full((2,), 1e-9), torch.zeros(2), 1e-2)


@pytest.mark.parametrize(
    ("failing", "reason"),
    [
        (kernel(trials.off_by, 0.5), "the output is off by 5.0e-01 of its norm, where 1.0e-02 is allowed"),
        (kernel(trials.raises, RuntimeError), "no kernel image is available"),
    ],
)
def test_a_kernel_that_fails_is_not_used_and_the_run_says_so_once(failing, reason, caplog):
    assert [failing.is_usable(CPU), failing.is_usable(CPU)] == [False, False]
    assert caplog.messages == [f"the fast norm failed on this GPU, so norms run unfused: {reason}."]
    assert failing.failure(CPU) == reason


@pytest.mark.parametrize(("error", "usable"), [(0.001, True), (0.5, False)])
def test_a_later_process_reads_the_verdict_and_says_again_what_it_falls_back_to(
    error, usable, new_process, tmp_path, caplog
):
    for _ in range(2):
        new_process()
        assert kernel(trials.off_by, error, tmp_path / "log").is_usable(CPU) == usable
    assert (runs(tmp_path / "log"), len(caplog.messages)) == (1, 0 if usable else 2)


@pytest.mark.parametrize("changed", ["describe_device", "package_versions", "source_digest", "arguments"])
def test_a_verdict_holds_for_one_card_software_and_size(changed, new_process, monkeypatch, tmp_path):
    kernel(trials.off_by, 0, tmp_path / "log").failure(CPU)
    new_process()
    if changed != "arguments":
        monkeypatch.setattr(verdicts, changed, lambda *_: "another")
    kernel(trials.off_by, 0.001 if changed == "arguments" else 0, tmp_path / "log").failure(CPU)
    assert runs(tmp_path / "log") == 2


@pytest.mark.parametrize(("error", "trials_run"), [(0, 1), (0.5, 2)])
def test_only_a_failure_expires(error, trials_run, new_process, monkeypatch, tmp_path):
    kernel(trials.off_by, error, tmp_path / "log").failure(CPU)
    new_process()
    later = time.time() + 2 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    kernel(trials.off_by, error, tmp_path / "log").failure(CPU)
    assert runs(tmp_path / "log") == trials_run


def test_forgetting_tries_a_kernel_again(tmp_path):
    passing = kernel(trials.off_by, 0, tmp_path / "log")
    passing.failure(CPU)
    verdicts.VERDICTS.forget(time.time())
    passing.failure(CPU)
    assert runs(tmp_path / "log") == 2


def test_a_kernel_that_raises_in_the_run_is_given_up_by_this_process_only(new_process, caplog):
    passing = kernel(trials.off_by, 0)
    assert passing.is_usable(CPU)
    passing.reject(CPU, RuntimeError("no space left"))
    assert not passing.is_usable(CPU)
    assert caplog.messages == ["the fast norm failed on this GPU, so norms run unfused: no space left."]
    new_process()
    assert passing.is_usable(CPU)


def test_running_out_of_memory_is_not_held_against_the_kernel(tmp_path):
    assert kernel(trials.raises, torch.OutOfMemoryError).failure(CPU)
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize("message", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"])
def test_nor_is_a_library_that_finds_no_memory(message):
    def fails(device):
        raise RuntimeError(message)

    assert trial.run_here(fails, CPU) == (message, True)


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"failure": null}', '{"failure": null, "time": "x"}'])
def test_a_damaged_verdict_is_made_again(damage, new_process, tmp_path):
    failing = kernel(trials.off_by, 0.5)
    reason = failing.failure(CPU)
    (stored,) = tmp_path.rglob("*.json")
    stored.write_text(damage)
    new_process()
    assert failing.failure(CPU) == reason


def test_a_cache_that_cannot_be_written_costs_no_verdict(tmp_path):
    (tmp_path / "cache").touch()
    assert kernel(trials.off_by, 0).is_usable(CPU)
    assert not kernel(trials.off_by, 0.5).is_usable(CPU)


def test_of_ranks_that_ask_at_once_only_one_runs_the_trial(tmp_path):
    passing = kernel(trials.off_by, 0, tmp_path / "log")
    threads = [threading.Thread(target=verdicts.Verdicts().get, args=(passing, CPU)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert runs(tmp_path / "log") == 1


def test_a_trial_in_this_process_leaves_the_callers_random_state():
    before = torch.get_rng_state()
    assert kernel(trials.off_by, 0).is_usable(CPU)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_trial_that_aborts_takes_only_its_own_process():
    outcome = RUN_IN_CHILD(kernel(trials.aborts), CPU)
    assert outcome == ("its trial was killed (Aborted): device-side assert", False)


@pytest.mark.sweep
def test_a_child_reports_a_mismatch(tmp_path):
    assert "is off by" in RUN_IN_CHILD(kernel(trials.off_by, 0.5, tmp_path / "log"), CPU).failure
    assert int((tmp_path / "log").read_text()) != os.getpid()


def test_a_trial_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(trial, "TIME_LIMIT", 0.2)
    assert RUN_IN_CHILD(kernel(trials.hangs), CPU).failure == "its trial did not end in 0.2 s"


def test_a_trial_that_no_other_process_can_load_runs_in_this_one():
    devices = []
    assert RUN_IN_CHILD(lambda device: devices.append(device), CPU).failure is None
    assert devices == [CPU]
