"""Merges an adapter into its base with peft, and saves the model with its tokenizer."""

import argparse

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter")
    parser.add_argument("--out", required=True)
    args = parser.parse_args()
    model = AutoPeftModelForCausalLM.from_pretrained(args.adapter).merge_and_unload()
    model.save_pretrained(args.out)
    AutoTokenizer.from_pretrained(args.adapter).save_pretrained(args.out)
