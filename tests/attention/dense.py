"""The oracle of the attention kernels: every pair of tokens, in float64."""

from itertools import accumulate, pairwise

import torch

from fullpipe.attention.kernels import Documents, KVChunk, Link, PrefixAttention, Span, attend
from fullpipe.models.op_context import OpContext


def dense(query, key, value, lengths, scale, window=None, softcap=None, sinks=None):
    rows, heads, length, _ = query.shape
    owner = torch.cat([torch.full((abs(n),), i if n > 0 else -1) for i, n in enumerate(lengths)]).view(rows, 1, length)
    behind = torch.arange(length)[:, None] - torch.arange(length)
    seen = (owner[..., None] == owner[..., None, :]) & (behind >= 0) & (behind < (window or length))
    key, value = (t.repeat_interleave(heads // t.shape[1], 1) for t in (key, value))
    scores = scale * query @ key.mT
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(rows, -1, length, 1)], -1)
    return (scores.softmax(-1)[..., :length] @ value * (owner >= 0)[..., None]).transpose(1, 2)


def inputs(rows, length, heads=4, groups=2, width=8, value_width=8, sinks=False, dtype=torch.float64):
    """Laid out token by token, as a model's projections are."""
    generator = torch.Generator().manual_seed(0)
    sizes = {"query": (heads, width), "key": (groups, width), "value": (groups, value_width)}
    made = {n: torch.randn(rows, length, *size, generator=generator).transpose(1, 2) for n, size in sizes.items()}
    made |= {"sinks": torch.randn(heads, generator=generator)} if sinks else {}
    return {name: tensor.to(dtype).requires_grad_() for name, tensor in made.items()}


def _upstream(out):
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)


def with_gradients(out, tensors):
    return [t.double() for t in (out, *torch.autograd.grad(out, list(tensors.values()), _upstream(out)))]


def assert_exact(tensors, lengths, function=attend, tolerance=1e-10, **options):
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in tensors.items()}
    out = function(**tensors, documents=Documents.from_lengths(lengths, "cpu"), scale=0.4, **options)
    wanted = dense(**exact, lengths=lengths, scale=0.4, **options)
    torch.testing.assert_close(
        with_gradients(out, tensors), with_gradients(wanted, exact), atol=tolerance, rtol=tolerance
    )


def in_slices(tensors, sizes, cuts, scale=0.4, **options):
    """Each slice's result, for one row."""
    documents, before = [range(*pair) for pair in pairwise(accumulate(sizes, initial=0))], []
    for start, stop in pairwise(cuts):
        own = [range(max(one.start, start), min(one.stop, stop)) for one in documents]

        columns, context = range(start, stop), OpContext()

        def earlier(key, value, columns=columns):
            (document,) = (one for one in documents if columns.start in one)

            def span(chunk):
                first, last = max(chunk.start, document.start), min(chunk.stop, document.stop)
                return Span(0, first - chunk.start, last - chunk.start, first - document.start)

            links = [(kv, Link(span(chunk), (span(columns),))) for chunk, kv in before if chunk.stop > document.start]
            before.append((columns, KVChunk(key.detach(), value.detach())))
            return PrefixAttention(links, before[-1][1])

        context.extend_prefix = earlier
        parts = {name: t if name == "sinks" else t[:, :, start:stop] for name, t in tensors.items()}
        yield attend(
            **parts,
            documents=Documents.from_lengths(tuple(map(len, own)), parts["query"].device, in_tree=True),
            scale=scale,
            context=context,
            **options,
        )


def sliced_results(tensors, sizes, cuts, **options):
    """The output and the gradients that `with_gradients` would give, from a row that runs slice by slice."""
    outs = list(in_slices(tensors, sizes, cuts, **options))
    whole = torch.cat(outs, 1).detach()
    for out, (start, stop) in reversed(list(zip(outs, pairwise(cuts), strict=True))):
        out.backward(_upstream(whole)[:, start:stop])
    return [t.double() for t in (whole, *(t.grad for t in tensors.values()))]


def assert_slices_exact(tensors, sizes, cuts, **options):
    wanted = with_gradients(dense(**tensors, lengths=sizes, scale=0.4, **options), tensors)
    torch.testing.assert_close(sliced_results(tensors, sizes, cuts, **options), wanted)
