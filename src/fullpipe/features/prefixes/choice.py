"""Decides how a model is sliced, or refuses to slice it."""

from collections import Counter

from fullpipe.attention.choice import require_document_finder
from fullpipe.attention.guard import describe_missing_copy
from fullpipe.errors import FullpipeError
from fullpipe.features.prefixes.cost import TokenCosts
from fullpipe.features.prefixes.guard import find_slicing_method
from fullpipe.features.prefixes.slicer import Slicer, SlicingMethod
from fullpipe.models.balance import has_balance_loss
from fullpipe.models.meta_model import MetaModel
from fullpipe.models.tiny import NoTinyCopyError

# Attention's F and B have 3.5 times the arithmetic of its F, and its kernels are slower than a matmul.
_ATTENTION_PASSES = 5


def choose_slicer(meta_model: MetaModel, count: int) -> Slicer:
    """Returns the model's slicer, and gives it fullpipe's attention. Raises FullpipeError if slices are not exact."""
    structure = meta_model.structure
    finder = require_document_finder(meta_model)
    method: SlicingMethod | str = f"they need fullpipe's attention, and {finder}"
    if not isinstance(finder, str):
        try:
            method = find_slicing_method(meta_model.model.config, structure.shifts_labels)
        except NoTinyCopyError as error:
            method = describe_missing_copy(error)
    if isinstance(finder, str) or isinstance(method, str):
        raise FullpipeError(
            f"slices={count} is not proved exact for this {structure.model_type} model: {method}; leave slices out."
        )
    meta_model.uses_fullpipe_attention = True
    balanced = bool(structure.routers) and has_balance_loss(meta_model.model)
    return Slicer(count, estimate_effort(meta_model), finder, method, has_balance_loss=balanced)


def estimate_effort(meta_model: MetaModel) -> TokenCosts:
    """Estimates a token's multiply-adds in the blocks, the head and attention. An error costs time, not exactness."""
    config = meta_model.model.config.get_text_config()
    _, *blocks, head = meta_model.structure.work
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    kinds = kinds or ["sliding" if window else "full"] * len(blocks)
    windows = Counter(window if "sliding" in kind else None for kind in kinds if "sliding" in kind or "full" in kind)
    heads = getattr(config, "num_attention_heads", None)
    if type(heads) is not int:
        return TokenCosts(sum(map(sum, blocks)), sum(head))
    width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    pair = _ATTENTION_PASSES * 2 * heads * width
    return TokenCosts(sum(map(sum, blocks)), sum(head), tuple((size, count * pair) for size, count in windows.items()))
