"""A tokenizer with one token a byte and an EOS, and a corpus as text."""

import json

from fullpipe.data.preparing import prepare_corpus
from fullpipe.data.store import LABEL_BIT, START_BIT
from tests.training.tiny import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def tokenizer(adds_bos=False, template=TEMPLATE):
    made = byte_tokenizer(adds_bos)
    made.add_special_tokens({"eos_token": "</s>"})
    made.chat_template = template
    return made


def save(folder, rows):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def prepared(folder, rows, seq_len=64, using=None, **options):
    return prepare_corpus(save(folder, rows), using or tokenizer(), seq_len, cache=folder / "cache", **options)


def texts(corpus, using=None):
    return [(using or tokenizer()).decode((sequence % START_BIT).tolist()) for sequence in corpus]


def learned(corpus, using=None):
    return [
        (using or tokenizer()).decode((sequence[sequence >= LABEL_BIT] % START_BIT).tolist()) for sequence in corpus
    ]
