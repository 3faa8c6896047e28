"""Answers a file of chats greedily with transformers, and prints the tokens and the seconds that generating took."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

PAGE_SIZE, PAGES, BATCH_TOKENS = 16, 1024, 256


def main(name: str, file: str, new_tokens: str, method: str, warms_up: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [json.loads(line)["messages"] for line in Path(file).read_text().splitlines()]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    greedy = GenerationConfig(do_sample=False, max_new_tokens=int(new_tokens), eos_token_id=tokenizer.eos_token_id)
    if int(warms_up):
        model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2)
    start = time.perf_counter()
    if method == "generate":
        batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        tokens = model.generate(**batch, generation_config=greedy)[:, batch["input_ids"].shape[1] :].tolist()
    else:
        cache = ContinuousBatchingConfig(page_size=PAGE_SIZE, num_blocks=PAGES, max_batch_tokens=BATCH_TOKENS)
        with model.continuous_batching_context_manager(greedy, continuous_batching_config=cache) as manager:
            tokens = answer_all(manager, [(prompt, int(new_tokens)) for prompt in prompts])
    print("\n" + json.dumps({"seconds": time.perf_counter() - start, "tokens": tokens}))


def answer_all(manager: Any, requests: list[tuple[list[int], int]]) -> list[list[int]]:
    """Returns the new tokens from continuous batching, for each prompt with its limit."""
    for number, (prompt, new_tokens) in enumerate(requests):
        manager.add_request(prompt, str(number), new_tokens)
    results = [manager.get_result(timeout=3600) for _ in requests]
    return [result.generated_tokens for result in sorted(results, key=lambda result: int(result.request_id))]


if __name__ == "__main__":
    main(*sys.argv[1:])
