"""Reinforcement learning by GRPO, on one set of ranks: the pipeline that trains also samples, so no weight moves.

torchrun --nproc-per-node 2 examples/grpo.py
"""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

import fullpipe

MODEL, STEPS, ANSWERS, LONGEST = "HuggingFaceTB/SmolLM2-135M-Instruct", 20, 6, 20
TOPICS = ["cats", "the sea", "rain", "trains", "bread", "the moon", "music", "winter", "maps", "bees", "tea", "chess"]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
pipe = fullpipe.Pipeline(MODEL, pp=2, schedule="zb1p", microbatches=4)  # with one stage a rank, sampling overlaps too
optimizer = torch.optim.AdamW(pipe.parameters(), lr=2e-5)


def reward(text):
    """Any Python will do. This one likes the letter s."""
    return text.lower().count("s") / LONGEST


def policy_gradient(log_probs, rows):
    """With one update for each batch of samples, GRPO's clipped ratio is 1, and this is its gradient."""
    return -(log_probs.sum(1) * rows["advantage"]).sum() / rows["tokens"]


for step in range(STEPS):
    chats = [[{"role": "user", "content": f"Tell me about {TOPICS[(3 * step + n) % len(TOPICS)]}."}] for n in range(3)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    answers = pipe.generate(prompts, LONGEST, temperature=1.0, n=ANSWERS)
    rewards = torch.tensor(list(map(reward, tokenizer.batch_decode(answers, skip_special_tokens=True))))
    groups = rewards.view(-1, ANSWERS)
    pairs = [(prompts[index // ANSWERS], answer) for index, answer in enumerate(answers)]
    ids = pad_sequence([torch.tensor(p + a) for p, a in pairs], batch_first=True)
    labels = pad_sequence([torch.tensor([-100] * len(p) + a) for p, a in pairs], batch_first=True, padding_value=-100)
    batch = {
        "input_ids": ids,  # padding at the end of a row needs no mask, since no token before it sees it
        "labels": labels,
        "advantage": ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten(),
        "tokens": (labels != -100).sum(),
    }
    pipe.train_step(batch, objective=policy_gradient)
    pipe.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if pipe.rank == 0:
        print(f"step {step + 1}: reward {rewards.mean():.3f}  {tokenizer.decode(answers[0])!r}", flush=True)
