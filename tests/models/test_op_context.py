"""An op's state belongs to one model, on whichever thread the op runs."""

import ast
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import fullpipe
from fullpipe.models import compat
from fullpipe.models.op_context import op_context
from tests.backward.test_deferred import middle_stage
from tests.oracle import make_batch, tiny

STATELESS = ["attention", "backward", "head", "stages", "features", "models/op_context.py", "models/wrapping.py"]


def test_no_state_is_global_or_local_to_a_thread():
    root = Path(fullpipe.__file__).parent
    paths = [path for name in STATELESS for path in (root.glob(name if ".py" in name else f"{name}/**/*.py"))]
    found = [
        f"{path}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Global)
        or (isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("ContextVar", "threading.local")))
    ]
    assert len(paths) > 40 and not found


def test_a_suspended_op_gets_its_state_back():
    model = nn.Sequential(nn.Linear(2, 2))
    context, jobs = op_context(model), []
    assert op_context(model[0]) is context
    with context.override(weight_grad_jobs=jobs, recomputing=True):
        with context.suspend():
            assert (context.weight_grad_jobs, context.recomputing) == (None, False)
        assert context.weight_grad_jobs is jobs and context.recomputing
    assert context.weight_grad_jobs is None


def packed(period):
    return make_batch(2, 12, seed=period, padded=False) | {"position_ids": (torch.arange(12) % period).expand(2, -1)}


@pytest.mark.parametrize(
    "options", [{"schedule": "zb1p", "recompute": True}, {"schedule": "gpipe", "slices": 2, "offload": True}], ids=str
)
def test_two_pipelines_on_two_threads_get_the_gradients_that_each_gets_alone(options):
    barrier, lockstep = threading.Barrier(2, timeout=30), threading.Event()

    def meet(*_):
        if lockstep.is_set():
            barrier.wait()

    def meet_in_both_passes(module, args, output):
        meet()
        if output.requires_grad:
            output.register_hook(meet)

    def step(pipe, batch):
        for weight in pipe.parameters():
            weight.grad = None
        try:
            return pipe.train_step(batch), [weight.grad.clone() for weight in pipe.parameters()]
        except BaseException:
            barrier.abort()
            raise

    model = tiny(blocks=2)
    for block in model.model.layers:
        block.input_layernorm.register_forward_hook(meet_in_both_passes)
    pipes = [fullpipe.Pipeline(copy.deepcopy(model), microbatches=2, **options) for _ in range(2)]
    batches = [packed(5), packed(7)]
    alone = list(map(step, pipes, batches))
    lockstep.set()
    with ThreadPoolExecutor(2) as threads:
        torch.testing.assert_close(list(threads.map(step, pipes, batches)), alone, rtol=0, atol=0)


def test_a_backward_on_another_thread_defers_and_recomputes_for_its_own_model_only(monkeypatch):
    """On CUDA, autograd runs every backward function on a thread of its own."""
    (split_model, split), (whole_model, whole) = middle_stage("llama", recompute=2), middle_stage("llama")
    hidden, grad = torch.randn(2, 2, 16, 32)
    for stage in (split, whole):
        stage.forward(0, [hidden])
    run_backward = compat.run_backward

    def on_another_thread(edges, grads):
        monkeypatch.undo()
        whole.backward(0, [grad])
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run_backward, edges, grads).result()

    def matrix_grads(local_model):
        return [weight.grad for weight in local_model.parameters.values() if weight.ndim == 2]

    monkeypatch.setattr(compat, "run_backward", on_another_thread)
    split.backward_input(0, [grad])
    assert all(grad is None for grad in matrix_grads(split_model))
    assert all(grad is not None for grad in matrix_grads(whole_model))
    split.backward_weights(0)
    torch.testing.assert_close(matrix_grads(split_model), matrix_grads(whole_model), rtol=0, atol=0)
