"""Seeded rows that start alike, and the forms in which a user may pass them."""

from random import Random

import torch

from tests.oracle import VOCABULARY


def random_rows(seed, count=8, trunk=14, branch=6):
    """Returns (tokens, labelled) for each row. Each takes a part of an earlier one, or all of it, and may go on."""
    random, rows = Random(seed), []

    def text(length):
        return random.choices(range(6, VOCABULARY), k=length)

    common = text(trunk)
    for _ in range(count):
        earlier = random.choice(rows)[0] if rows else common
        start = random.choice([common, earlier, earlier[: random.randint(trunk, max(trunk, len(earlier)))]])
        tokens = start + text(random.choice([0, 1, branch, branch]) + 3 * (start is common))
        first = random.choice([2, trunk - 3, trunk, len(tokens) - 2])
        rows.append(
            (tokens, [place == first or (place > first and random.random() < 0.8) for place in range(len(tokens))])
        )
    return rows


def grouped_rows(groups, size, prompt, answer, system=0, seed=0):
    """Returns `groups` prompts after one system prompt, each with `size` labelled answers that start differently."""
    random, rows = Random(seed), []
    common = random.choices(range(6, VOCABULARY), k=system)
    for group in range(groups):
        question = [6 + group, *random.choices(range(6, VOCABULARY), k=prompt - 1)][:prompt]
        for index in range(size):
            tokens = [*common, *question, 6 + index, *random.choices(range(6, VOCABULARY), k=answer - 1)]
            rows.append((tokens, [place >= system + prompt for place in range(len(tokens))]))
    return rows


def _columns(row):
    ids = torch.tensor(row[0])
    return {"input_ids": ids, "labels": ids.masked_fill(~torch.tensor(row[1]), -100)}


def _stack(rows, side="right"):
    def pad(key):
        value = -100 if key == "labels" else 0
        return torch.nn.utils.rnn.pad_sequence([row[key] for row in rows], True, value, side)

    return {key: pad(key) for key in rows[0]}


def padded(rows, side="right"):
    return _stack([_columns(row) | {"attention_mask": torch.ones(len(row[0]), dtype=torch.long)} for row in rows], side)


def packed(rows, per_row=2):
    """Each row ends in a document of padding."""
    documents = [_columns(row) | {"position_ids": torch.arange(len(row[0]))} for row in rows]
    packs = [documents[first : first + per_row] for first in range(0, len(rows), per_row)]
    width = max(sum(len(document["labels"]) for document in pack) for pack in packs) + 1
    for pack in packs:
        room = width - sum(len(document["labels"]) for document in pack)
        pack.append(_columns(([0] * room, [False] * room)) | {"position_ids": torch.arange(room)})
    return _stack([{key: torch.cat([document[key] for document in pack]) for key in pack[0]} for pack in packs])


def every_form(seed=0):
    rows = random_rows(seed, 12)
    ready_made = [padded(rows[:4]), padded(rows[4:7]), packed(rows[7:])]
    return [padded(rows), padded(random_rows(seed + 1, 12), "left"), packed(random_rows(seed + 2, 12)), ready_made]


def trunk_units(pipe):
    """The readers of each unit of shared prefixes in the latest step."""
    return list(filter(None, pipe._engine.last_schedule.trunk))


def computed_tokens(pipe, step):
    """The tokens that this rank's first block runs on during `step()`, with one of padding for each unit."""
    counts, block = [], pipe._local_model.blocks[pipe._local_model.local_blocks[0]]
    with block.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:2].numel())):
        step()
    return counts
