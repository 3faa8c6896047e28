"""Small tokenizers of each kind, with tokens that split characters."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL = ["<s>", "</s>", "<|im_start|>"]
KINDS = ["byte-level", "byte fallback", "metaspace", "wordpiece"]
_WORDS = ["It", "leaves", "at", "seven", "a"]
_LETTERS = list(map(chr, range(ord("!"), ord("~") + 1)))


@cache
def tokenizer_of(kind):
    """All start a text with <s>. Tests share them, so copy one before changing it."""
    backend = {"byte-level": _byte_level, "wordpiece": _wordpiece}.get(kind, lambda: _sentencepiece(kind))()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def _byte_level():
    letters = bytes_to_unicode()
    pieces = [bytes([byte]) for byte in range(256)] + [f" {word}".encode() for word in _WORDS]
    pieces += [b"It", b"a\xe2", b"\x82\xac", b"\xac\xe2\x82", b"\xef\xbf\xbd", b"\xf0\x9f", b"\x80 a"]
    vocabulary = {"".join(letters[byte] for byte in piece): index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(kind):
    falls_back = kind == "byte fallback"
    pieces = ["<unk>", "▁", "▁▁", "\ufffd", *(f"▁{word}" for word in _WORDS), *_LETTERS]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] if falls_back else ["\n"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, falls_back))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    as_llama = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(as_llama) if falls_back else decoders.Metaspace(prepend_scheme="first")
    return tokenizer


def _wordpiece():
    pieces = ["[UNK]", "\ufffd", *_WORDS[:-1], *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer
