"""A job's tokenizer and tokenised data, which are prepared before the model is loaded."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rich.console import Console
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from fullpipe.data.corpus import Corpus
from fullpipe.data.isolation import Isolation, detect_isolation
from fullpipe.data.preparing import prepare_corpus
from fullpipe.data.tokenizer import load_tokenizer, tokenizer_source
from fullpipe.errors import FullpipeError
from fullpipe.models.adapters.saved import SavedAdapter
from fullpipe.models.adapters.sources import AdapterSource, pinned_commits, resolve_base_model
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.source import build_meta_model, max_positions, read_config
from fullpipe.models.loading.stop_tokens import get_stop_tokens
from fullpipe.models.parts import get_vocab_size
from fullpipe.options import DEFAULT_SEQ_LEN
from fullpipe.training.identity import run_identity
from fullpipe.training.options import TrainOptions

_WHY_NOT_PACKED = {
    "padded": "this model would let packed documents see each other, so rows are padded instead",
    "alone": "at this --seq-len the model encodes positions by a micro-batch's longest row, so each row runs alone",
}


@dataclass(frozen=True)
class TrainingData:
    tokenizer: PreTrainedTokenizerBase
    corpus: Corpus
    held_out: Corpus | None
    isolation: Isolation
    identity: dict[str, Any]
    adapter: bool  # whether an adapter is trained, and not the whole model
    notes: list[str]  # lines for the run's summary
    length_reason: str  # why the corpus has its length, if that was not given


@dataclass(frozen=True)
class TokenizerSetup:
    """The tokenizer, and the limits and stop tokens of the model that the data is tokenised for."""

    tokenizer: PreTrainedTokenizerBase
    seq_len: int  # the limit, where the options leave the length to the data
    vocabulary: int
    stop_tokens: list[int]

    def read(
        self, options: TrainOptions, config: PreTrainedConfig, console: Console
    ) -> tuple[Corpus, Corpus | None, Isolation]:
        """Tokenises the data. Returns the training and held-out corpora, and how the model needs rows batched."""

        def isolation_at(length: int) -> Isolation:
            return Isolation("padded") if options.objective == "reward" else detect_isolation(config, length)

        first_guess = options.seq_len or min(self.seq_len, DEFAULT_SEQ_LEN)
        isolation = isolation_at(first_guess)
        preferences = options.preferences
        pack = options.pack and isolation.rows == "packed" and not preferences
        tokenise = partial(
            prepare_corpus, **vars(self), preferences=preferences, pack=pack, cache=options.cache, console=console
        )
        fitting: dict[str, Any] = {} if options.seq_len else {"fit_length": True, "also_fit": options.eval_data}
        corpus, held_out = tokenise(
            source=options.data, holdout=options.holdout, weights=options.source_weights, **fitting
        )
        length = corpus.seq_len
        if length != first_guess and isolation_at(length) != isolation:  # as under dynamic rotary scaling
            return replace(self, seq_len=length).read(replace(options, seq_len=length), config, console)
        if options.eval_data:
            held_out, _ = tokenise(source=options.eval_data, seq_len=length)
        return corpus, held_out, isolation


class DataReader:
    """Loads a job's model config and tokenizer, and then tokenises its data with `read`."""

    def __init__(self, options: TrainOptions) -> None:
        self._options, base = options, resolve_base_model(options.model)
        self._base, self._adapter = base or options.model, bool(base or options.lora_rank)
        # A saved adapter has its own vocabulary size and stop tokens.
        saved = SavedAdapter(AdapterSource(base, options.model)) if base else None
        self._config, model = read_config(self._base), saved.original if saved else build_meta_model(self._base)
        seq_len, source = options.max_seq_len(max_positions(self._config)), tokenizer_source(options.model, self._base)
        tokenizer = load_tokenizer(source, options.chat_template, options.resize_embeddings)
        if is_classifier(model) and options.objective != "reward":
            raise FullpipeError(f"{options.model} is a classifier; add --objective reward, or train it from Python.")
        grown = len(tokenizer) if options.resize_embeddings else 0
        tokens = max(self._config.get_text_config().vocab_size, grown, get_vocab_size(saved.base) if saved else 0)
        self.setup = TokenizerSetup(tokenizer, seq_len, tokens, get_stop_tokens(model))

    def read(self, console: Console) -> TrainingData:
        options = self._options
        corpus, held_out, isolation = self.setup.read(options, self._config, console)
        labels = {"labels": "next token" if isolation.shifts_labels else "shifted for the model", **corpus.fingerprint}
        identity = run_identity(options, self._base, self._config, labels)
        notes = [str(corpus.summary), *([f"evaluating on {held_out.summary}"] if held_out is not None else [])]
        notes += [f"{name} is at commit {commit}" for name, commit in pinned_commits(options.model).items()]
        if not isolation.checked:
            notes.append("no tiny copy of this model runs, so packing cannot be proved exact and rows are padded")
        elif isolation.rows == "alone" or (options.pack and not corpus.packed and not options.preferences):
            notes.append(_WHY_NOT_PACKED[isolation.rows])
        at_limit = not options.seq_len and corpus.seq_len == self.setup.seq_len
        reason = "the most that this model and batch size allow" if at_limit else "chosen to hold the longest row"
        return TrainingData(self.setup.tokenizer, corpus, held_out, isolation, identity, self._adapter, notes, reason)
