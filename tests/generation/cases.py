"""Prompts, and what transformers generates for them one at a time."""

import random

import torch

from tests.oracle import VOCABULARY


def make_prompts(lengths=(5, 1, 17, 9, 2, 12, 11), seed=0, vocabulary=VOCABULARY):
    generator = random.Random(seed)
    return [[generator.randrange(3, vocabulary) for _ in range(length)] for length in lengths]


def reference(model, prompts, new, **options):
    model.eval()
    rows = [torch.tensor([prompt]) for prompt in prompts]
    options = {"max_new_tokens": new, "do_sample": False, "pad_token_id": 0} | options
    outputs = [model.generate(input_ids=row, attention_mask=torch.ones_like(row), **options) for row in rows]
    return [output[0, len(prompt) :].tolist() for prompt, output in zip(prompts, outputs, strict=True)]


@torch.no_grad()
def assert_greedy(model, prompts, outputs):
    """Checks that each new token is the likeliest after those before it, with one plain forward for each prompt."""
    model.eval()
    for prompt, tokens in zip(prompts, outputs, strict=True):
        ids = torch.tensor([prompt + tokens[:-1]])
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        assert logits[0, len(prompt) - 1 :].argmax(-1).tolist() == tokens


class Letters:
    """A tokenizer whose tokens are single characters."""

    def decode(self, tokens, **options):
        return "".join(chr(0x100 + token) for token in tokens)
