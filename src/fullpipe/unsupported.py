"""The pairs of features that do not work together. docs/unsupported.md lists the same pairs."""

from collections.abc import Mapping
from typing import Literal

from fullpipe.errors import FullpipeError

Feature = Literal[
    "tp",
    "fsdp",
    "vocab_parallel",
    "slices",
    "share_prefixes",
    "quantize",
    "offload",
    "offload_optimizer",
    "reshard",
    "no fsdp",
    "ep",
    "sequence_parallel",
    "no tp",
    "router_bias_rate",
    "an adapter",
    "an optimizer of whole experts",
    "an optimizer of whole matrices",
    "an optimizer of whole embeddings",
    "training without an adapter",
    "another attention",
    "loss_fn",
    "pipedream-2bw",
    "post_validation",
    "inference",
    "lora_rank",
    "a LoRA setting",
    "no new adapter",
    "lora_dropout",
    "preferences",
    "balance_loss",
    "resize_embeddings",
    "nn.Sequential",
    "an adapter of another rank",
    "an adapter on the embeddings",
    "a model object with fewer tokens",
    "a model without weights",
    "train_step",
    "fit",
    "generate",
    "objective",
    "log_probs",
    "num_labels",
    "a classifier",
    "--objective kto",
    "save_pretrained",
    "a whole model to save",
    "fullpipe check",
    "load_batches",
]
# The user's value for each feature. None and False mean that it is not in use. `PipelineConfig.features` gives those
# that follow from the options; the model and the method that is called give the rest.
Features = Mapping[Feature, object]

_ONLY_INFERS = "this Pipeline was built with inference=True and cannot train; build one without it."

# The first pair that is in use is the one that is reported.
REFUSALS: dict[tuple[Feature, Feature], str] = {
    ("post_validation", "fsdp"): "post_validation cannot call off FSDP's gathers; leave it out, or use fsdp=False.",
    ("inference", "train_step"): _ONLY_INFERS,
    ("inference", "fit"): _ONLY_INFERS,
    ("pipedream-2bw", "fsdp"): (
        "pipedream-2bw keeps two whole versions of the weights, which FSDP would shard; use fsdp=False."
    ),
    ("pipedream-2bw", "train_step"): (
        "the steps of pipedream-2bw run into each other, so train_step cannot take one; use fit()."
    ),
    ("pipedream-2bw", "fullpipe check"): (
        "the gradients of pipedream-2bw are one step old by design; check 1f1b, which has the same order of ops."
    ),
    ("lora_rank", "an adapter of another rank"): (
        "lora_rank={lora_rank} was given for a model that has an adapter of rank {an adapter of another rank}; "
        "leave it out to train that one on, or merge it first."
    ),
    ("a LoRA setting", "no new adapter"): (
        "{a LoRA setting} shapes a new adapter; give it with lora_rank, for a model that has no adapter yet."
    ),
    ("lora_dropout", "preferences"): (
        "--objective {preferences} turns all dropout off, which would set the model apart from its reference; "
        "leave --lora-dropout out."
    ),
    ("lora_rank", "a model without weights"): (
        "lora_rank would freeze random weights, since this model is only a config; "
        "leave it out, or pass a model with weights."
    ),
    ("resize_embeddings", "an adapter on the embeddings"): (
        "the adapter has LoRA or trainable tokens on the embedding or the head, which peft cannot also train whole for "
        "{resize_embeddings} tokens; merge it with `fullpipe export --merge`, and resize the merged model."
    ),
    ("resize_embeddings", "a model object with fewer tokens"): (
        "resize_embeddings={resize_embeddings} would change the model object that was passed; "
        "call its resize_token_embeddings() first, or pass its name or folder."
    ),
    ("nn.Sequential", "tp"): "an nn.Sequential has no tp_plan for tp={tp}; use tp=1, and split it with pp or fsdp.",
    ("nn.Sequential", "lora_rank"): "lora_rank={lora_rank} needs a transformers model; leave it out.",
    ("nn.Sequential", "balance_loss"): "an nn.Sequential has no balance loss; leave balance_loss out.",
    ("nn.Sequential", "resize_embeddings"): "an nn.Sequential has no vocabulary; leave resize_embeddings out.",
    ("nn.Sequential", "vocab_parallel"): "an nn.Sequential has no vocabulary; leave vocab_parallel out.",
    ("nn.Sequential", "generate"): "an nn.Sequential cannot generate; use a causal language model of transformers.",
    ("nn.Sequential", "load_batches"): (
        "an nn.Sequential takes no tokens; make its batches of (inputs, targets) yourself."
    ),
    ("nn.Sequential", "save_pretrained"): (
        "an nn.Sequential is no transformers model; use save_checkpoint(), or save each rank's named_parameters()."
    ),
    ("vocab_parallel", "loss_fn"): (
        "a loss_fn takes whole logits, which no rank has under vocab_parallel; leave out one of the two."
    ),
    ("nn.Sequential", "slices"): "an nn.Sequential has no sequence that fullpipe could slice; leave slices out.",
    ("slices", "loss_fn"): "a loss_fn takes the logits of whole rows, which no slice has; leave out one of the two.",
    ("slices", "another attention"): (
        "only fullpipe's attention sees the keys of earlier slices, not {another attention}; leave attention out."
    ),
    ("slices", "pipedream-2bw"): (
        "pipedream-2bw carries whole micro-batches into the next step, and has no bubble for slices to fill; "
        "use 1f1b with slices."
    ),
    ("nn.Sequential", "share_prefixes"): "an nn.Sequential has no tokens to share; leave share_prefixes out.",
    ("share_prefixes", "loss_fn"): (
        "a loss_fn takes the logits of whole rows, which shared prefixes never make; leave out one of the two."
    ),
    ("share_prefixes", "another attention"): (
        "only fullpipe's attention sees the keys of a shared prefix, not {another attention}; leave attention out."
    ),
    ("nn.Sequential", "objective"): "an nn.Sequential has no log-probabilities for an objective; use its loss_fn.",
    ("nn.Sequential", "log_probs"): "an nn.Sequential has no log-probabilities; use a model of transformers.",
    ("nn.Sequential", "num_labels"): "an nn.Sequential has the head that it was built with; leave num_labels out.",
    ("a classifier", "loss_fn"): "a loss_fn takes a language model's logits; give a classifier's loss as objective=.",
    ("a classifier", "vocab_parallel"): "a classifier has no head over the vocabulary; leave vocab_parallel out.",
    ("a classifier", "slices"): (
        "a classifier looks for its token in the whole row, which no slice has; leave slices out."
    ),
    ("a classifier", "balance_loss"): "transformers gives a classifier no balance loss; leave balance_loss out.",
    ("a classifier", "log_probs"): "a classifier gives no log-probabilities of tokens; use scores().",
    ("a classifier", "generate"): "a classifier cannot generate; use a causal language model.",
    ("--objective kto", "pipedream-2bw"): (
        "KTO estimates its KL term on the weights that a step will use, which pipedream-2bw has already started on; "
        "use 1f1b."
    ),
    ("nn.Sequential", "quantize"): "an nn.Sequential has no adapter to train beside 4-bit weights; leave quantize out.",
    ("quantize", "training without an adapter"): (
        "weights in 4 bits cannot be trained; add lora_rank, or train the 16-bit model without quantize."
    ),
    ("quantize", "tp"): "tp={tp} would cut through the blocks of 4-bit weights; use tp=1, and split the model with pp.",
    ("quantize", "fsdp"): "FSDP does not shard 4-bit weights, which are nearly all; use fsdp=False, and a larger pp.",
    ("quantize", "a whole model to save"): (
        "this model's weights are in 4 bits, and it has no adapter to save; use the model that it was loaded from."
    ),
    ("reshard", "no fsdp"): "reshard is a way to run FSDP; add fsdp, or leave reshard out.",
    ("offload", "pipedream-2bw"): (
        "the micro-batches of pipedream-2bw wait from one step into the next, and offload plans one step; use 1f1b."
    ),
    ("offload_optimizer", "pipedream-2bw"): (
        "pipedream-2bw updates the weights within a step, when those on the host cannot be fetched; use 1f1b."
    ),
    ("inference", "offload"): "with inference=True nothing waits for a backward pass; leave offload out.",
    ("inference", "offload_optimizer"): "with inference=True there is no optimizer; leave offload_optimizer out.",
    ("an optimizer of whole matrices", "tp"): (
        "--optimizer {an optimizer of whole matrices} works on whole matrices, which tp={tp} splits; "
        "use adamw, or split the model with --pp."
    ),
    ("an optimizer of whole matrices", "fsdp"): (
        "--optimizer {an optimizer of whole matrices} works on whole matrices, which FSDP shards; "
        "use adamw, or split the model with --pp."
    ),
    ("an optimizer of whole embeddings", "vocab_parallel"): (
        "--optimizer {an optimizer of whole embeddings} keeps state for a whole embedding, which vocab_parallel "
        "spreads; use adamw or muon, or leave --vocab-parallel out."
    ),
    ("an optimizer of whole experts", "ep"): (
        "--optimizer {an optimizer of whole experts} keeps state for a block's experts together, which ep={ep} "
        "spreads; use adamw or muon."
    ),
    ("nn.Sequential", "ep"): "an nn.Sequential has no experts that fullpipe could spread; leave ep out.",
    ("nn.Sequential", "router_bias_rate"): "an nn.Sequential has no routers; leave router_bias_rate out.",
    ("ep", "pipedream-2bw"): "the replicas of pipedream-2bw do not run in lockstep, as ep={ep} needs; use 1f1b.",
    ("sequence_parallel", "no tp"): "sequence_parallel splits what tp replicates; add tp, or leave it out.",
    ("router_bias_rate", "an adapter"): (
        "the routers' biases belong to the frozen base, and a saved adapter would lack them; "
        "leave router_bias_rate out, or train all weights."
    ),
    ("router_bias_rate", "post_validation"): (
        "the next step must wait for the routers' new biases, so post_validation has nothing to run; leave it out."
    ),
    ("router_bias_rate", "pipedream-2bw"): (
        "the steps of pipedream-2bw run into each other, so none has counts of its own for the routers; use 1f1b."
    ),
    ("inference", "router_bias_rate"): "with inference=True no step moves a bias; leave router_bias_rate out.",
}


def check_features(features: Features) -> None:
    """Raises FullpipeError for the first pair in `REFUSALS` of which both features are in use."""
    used = {name: value for name, value in features.items() if value is not None and value is not False}
    for pair, message in REFUSALS.items():
        if used.keys() >= set(pair):
            raise FullpipeError(message.format(**used))
