"""The GPU's fused cross entropy, with its functions run uncompiled on the CPU."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.head_memory import Head
from fullpipe.features.vocabulary import softmax
from fullpipe.features.vocabulary.routes import Route, VocabShard
from fullpipe.head import fused, lazy
from fullpipe.head.chunks import LossState
from fullpipe.head.scaling import LogitScaling
from fullpipe.kernel_guard import VERDICTS, trial
from fullpipe.models.op_context import op_context
from fullpipe.profiling.op_counter import OpCounter
from tests.features.objectives import test_pipeline as objectives
from tests.head.test_loss import LOSSES, MODELS, entropy, matches

CPU = torch.device("cpu")


@contextmanager
def fused_chunks():
    """Gives every head fused chunks of 6 rows, and yields a spy on the pass that writes the gradient."""
    with (
        mock.patch.object(lazy._LazyHead, "_fused_rows", return_value=6),
        mock.patch.object(fused, "overwrite_with_gradient", wraps=fused.overwrite_with_gradient) as spy,
    ):
        yield spy


def matches_fused(check=matches, *args, **options):
    with fused_chunks() as spy:
        check(*args, **options)
    assert spy.call_count > 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [*({"model_type": name} for name in MODELS), {"lora": 0.0}], ids=str)
def test_fused_chunks_give_the_unsplit_models_gradients(make, dtype):
    matches_fused(dtype=dtype, **make)


@pytest.mark.parametrize("loss", ["larger", "sum", "tanh last"])
def test_other_losses_are_fused_too(loss):
    matches_fused(loss=loss)


def test_an_objectives_log_probs_are_fused():
    matches_fused(objectives.matches, next(iter(objectives.OBJECTIVES)))


@pytest.mark.sweep
@pytest.mark.parametrize("make", [{"model_type": "gemma2"}, {"lora": 0.0}], ids=str)
def test_under_tensor_parallelism(ranks, make):
    ranks(2).run(matches_fused, tp=2, **make)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits.clamp(-0.1, 0.1),
        lambda logits: logits * -2,
        lambda logits: logits * torch.tensor(2.0),
        lambda logits: logits.tanh().tanh(),
        lambda logits: logits.div(0.01, rounding_mode="floor"),
        lambda logits: logits.double(),
    ],
)
def test_logits_of_another_form_take_the_plain_path(change):
    with mock.patch.dict(LOSSES, other=lambda logits, labels: entropy(change(logits), labels)), fused_chunks() as spy:
        matches(loss="other")
    spy.assert_not_called()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("ops", "scaling"),
    [([], LogitScaling()), ([lambda x: torch.tanh(x / 4) * 3], LogitScaling(0.25, 3.0))],
    ids=["plain", "capped"],
)
def test_a_vocabulary_shards_softmax_is_the_plain_ones(monkeypatch, ops, scaling, training):
    monkeypatch.setattr(fused, "_MAX_ELEMENTS", 8 * 30)
    route = Route.from_sorted_ids(np.arange(0, 60, 3), VocabShard(60, 2, 1, 30, 30), CPU)
    matrix, features = torch.randn(30, 8), [torch.randn(20, 8)]
    plain, result = (
        softmax.local_softmax(softmax.HeadShard([matrix], None, ops, None, form), features, route, training)
        for form in (None, scaling)
    )
    torch.testing.assert_close(result[0], plain[0])
    if training:
        torch.testing.assert_close(result[1], plain[1])


@pytest.mark.parametrize(
    ("gigabytes", "trained", "rows"),
    [(16, True, 768), (22.3, True, 1536), (25.8, True, 1536), (80, True, 4096), (80, False, 1024)],
)
@pytest.mark.parametrize("cap", [None, 30.0])
def test_a_chunk_is_as_large_as_the_card_allows_and_has_no_temporaries(gigabytes, trained, rows, cap):
    model = Head(8, 128_256, torch.bfloat16, cap).requires_grad_(trained)
    lazy.install(model)
    lazy.use_gpu_chunks(model, gigabytes * 1e9)
    hidden = torch.randn(5000, 8, dtype=torch.bfloat16, requires_grad=True)
    with OpCounter() as live, op_context(model).override(loss=LossState(1.0)):
        model(hidden, torch.zeros(5000, dtype=torch.long))
    assert live.peak == pytest.approx(rows * 128_256 * 2, rel=0.04)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Takes the CPU for a GPU. Yields a mock in the place of torch.compile, which returns its function unchanged."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(trial, "run_in_child", trial.run_here)
    monkeypatch.setattr(fused, "can_compile_gpu_kernels", lambda device: True)
    monkeypatch.setattr(fused, "_compiled", compiler := mock.Mock(side_effect=lambda function: function))
    VERDICTS.forget(0)
    yield compiler
    VERDICTS.forget(0)


@pytest.mark.parametrize("capped", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_trial_passes_right_kernels(compiled, dtype, capped):
    assert fused.is_compiled(CPU, 262_144, dtype, capped)


def test_the_trial_sees_an_error_beside_the_targets(compiled):
    def biased(logits, column, shift, weight, *others):
        fused._overwrite(logits, column, shift, weight * 1.05, *others)

    compiled.side_effect = lambda function: biased if function is fused._overwrite else function
    assert not fused.is_compiled(CPU, 50_257, torch.bfloat16, True)


@pytest.mark.parametrize(
    "fault",
    [
        mock.Mock(side_effect=RuntimeError("no ptxas")),
        lambda logits, *others: fused._overwrite(logits[:, :-1], *others),
    ],
    ids=["crash", "mismatch"],
)
def test_a_kernel_that_fails_its_trial_costs_only_speed(compiled, caplog, fault):
    compiled.side_effect = lambda function: fault if function is fused._overwrite else function
    matches_fused(dtype=torch.bfloat16)
    assert compiled.call_count == 2
    assert caplog.text.count("cross entropy runs unfused") == 1


@pytest.mark.parametrize("good_calls", [4, 5])
def test_a_kernel_that_fails_in_mid_run_costs_only_speed(compiled, caplog, good_calls):
    compiled.side_effect = lambda function: function if compiled.call_count <= good_calls else 1 / 0
    matches_fused(dtype=torch.bfloat16)
    assert compiled.call_count == good_calls + 1
    assert caplog.text.count("cross entropy runs unfused") == 1
