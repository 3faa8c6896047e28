"""Tiny models, batches, and the comparison with the unsplit model in one process."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

import fullpipe

VOCABULARY = 97
TOLERANCE = 1e-4


def tiny(model_type="llama", blocks=5, **overrides):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": blocks, "num_attention_heads": 4}
    if model_type == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | overrides))


def make_batch(rows=8, length=9, seed=0, padded=True, vocabulary=VOCABULARY):
    """Rows of different lengths, with some labels ignored."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, vocabulary, (rows, length), generator=generator)
    if not padded:
        return {"input_ids": ids, "labels": ids.clone()}
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
    labelled = mask & ((torch.rand(rows, length, generator=generator) > 0.2) | (torch.arange(length) == 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~labelled, -100)}


def make_packed_batch(rows=4, length=24, seed=0):
    """Rows of three documents each, whose second halves are labelled, and each document as a batch of its own."""
    generator, documents = torch.Generator().manual_seed(seed), []
    for _ in range(rows):
        first, second = torch.randint(2, length // 3, (2,), generator=generator).tolist()
        for size in (first, length - first - second, second):
            ids, positions = torch.randint(3, VOCABULARY, (1, size), generator=generator), torch.arange(size)[None]
            labels = ids.masked_fill(positions < size // 2, -100)
            documents.append({"input_ids": ids, "position_ids": positions, "labels": labels})
    return {key: torch.cat([one[key] for one in documents], 1).view(rows, length) for key in documents[0]}, documents


def reference_step(model, batch):
    """The loss of the unsplit model, with its gradients added to `.grad`."""
    parts = batch if isinstance(batch, list) else [batch]
    counts = [(part["labels"][:, 1:] != -100).sum() for part in parts]
    losses = (model(**part, use_cache=False).loss for part in parts)
    loss = sum(loss * n / sum(counts) for loss, n in zip(losses, counts, strict=True))
    loss.backward()
    return loss.detach()


def reference_log_probs(model, batch):
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
    logits = model(**inputs, use_cache=False).logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.pad(
        -torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none"), (1, 0)
    )


def objective_step(model, batch, objective):
    """As `reference_step`, under an objective that reports no metrics."""
    loss = sum(
        objective(reference_log_probs(model, part), part) for part in (batch if isinstance(batch, list) else [batch])
    )
    loss.backward()
    return loss.detach()


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value):
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def whole(tensor):
    """Collective for a DTensor."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def joined(pipe, tensors):
    """A rank's weights or gradients by name, each whole, those of spread experts and vocabularies too. Collective."""
    own = {name: whole(tensor) for name, tensor in tensors.items()}
    for name in sorted(pipe._local_model.plan.expert_weights & own.keys()):
        if own[name] is not None:
            parts = [torch.empty_like(own[name]) for _ in range(pipe._mesh.ep)]
            dist.all_gather(parts, own[name].detach().contiguous(), pipe._mesh.submesh("ep").get_group())
            own[name] = torch.cat(parts)
    for name in pipe._local_model.vocab_rows:
        parts = gather(None if own[name] is None else own[name].detach())
        parts = [parts[pipe._mesh.global_rank_of(rank)] for rank in range(pipe._mesh.pp)]
        own[name] = None if all(part is None for part in parts) else torch.cat(parts)
    return own


def assert_same_gradients(pipe, reference, tolerance=TOLERANCE):
    expected = dict(reference.named_parameters())
    owned = {name for names in gather([name for name, _ in pipe.named_parameters()]) for name in names}
    assert owned == expected.keys()
    for name, found in joined(pipe, {name: weight.grad for name, weight in pipe.named_parameters()}).items():
        grad = expected[name].grad
        if grad is None:
            assert found is None, name
        else:
            error = (found - grad).norm() / grad.norm().clamp(min=1e-30)
            assert error <= tolerance, f"{name}: relative error {error}"


def replica_part(batch, pipe):
    """This replica's rows, or its micro-batches."""
    own = slice(pipe.dp_rank, None, pipe.dp_size)
    return batch[own] if isinstance(batch, list) else {key: value[own] for key, value in batch.items()}


def assert_matches(model, batches, tp=1, dp=1, **options):
    """Build a pipeline over all ranks and compare each step's loss and raw gradients with the unsplit model's."""
    reference = copy.deepcopy(model)
    pipe = fullpipe.Pipeline(model, pp=world_size() // (tp * dp), tp=tp, dp=dp, **options)
    for batch in batches:
        for weight in [*pipe.parameters(), *reference.parameters()]:
            weight.grad = None
        loss = pipe.train_step(replica_part(batch, pipe))
        torch.testing.assert_close(loss, reference_step(reference, batch), rtol=1e-5, atol=0)
        assert_same_gradients(pipe, reference)
    return pipe, reference
