"""Tries the fused cross entropy on a rank's shard of the vocabulary, before any weight is loaded."""

from fullpipe.distributed.mesh import Mesh
from fullpipe.features.tensor.plan import chunk_range
from fullpipe.features.vocabulary.weights import vocab_shard_range
from fullpipe.head import fused
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.meta_model import MetaModel

_SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def check_kernels(meta_model: MetaModel, mesh: Mesh, holds_head: bool, vocab_parallel: bool) -> None:
    """Asks for the verdict on the kernels that this rank's head will run, if it has a head or a shard of one.

    The config tells whether the logits are capped. A model that turns out otherwise gets its trial at its first loss.
    """
    model = meta_model.model
    if meta_model.sequential or meta_model.frozen or is_classifier(model) or not (holds_head or vocab_parallel):
        return
    vocabulary, dtype = meta_model.vocab_size, meta_model.dtype or model.dtype
    if fused.is_fusable(vocabulary, dtype):
        width = vocab_shard_range(vocabulary, mesh.pp, mesh.pp_rank)[1] if vocab_parallel else vocabulary
        config = model.config.get_text_config()
        capped = any(getattr(config, name, None) for name in _SOFT_CAPS)
        fused.is_compiled(mesh.device, chunk_range(width, mesh.tp, mesh.tp_rank)[1], dtype, capped)
