"""What saving a model and saving an adapter share: gathering and casting tensors, and replacing files safely."""

import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from fullpipe.distributed.dtensors import full_tensor
from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models import compat
from fullpipe.models.loading.files import GENERATION_CONFIG_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from fullpipe.models.loading.source import ADAPTER_CONFIG_NAME

T = TypeVar("T")

# An adapter's files count among a model's, since transformers opens a folder that has both as the adapter.
_WEIGHT_FILE = re.compile(
    r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"
    r"|adapter_(model\.safetensors|model\.bin|config\.json)"
)


class StagingFolder:
    """A hidden folder `path` that the ranks of `group` write into, whose files move into `folder` when complete."""

    def __init__(self, folder: Path, group: dist.ProcessGroup | None) -> None:
        self.folder, self.path = folder, folder / ".incomplete"
        self._group = group
        self.rank = 0 if group is None else group.rank()

    def run_on_all_ranks(self, step: Callable[[], T]) -> list[T]:
        """Runs `step` on every rank and returns all results, or raises the first rank's failure on every rank."""
        result, message = None, None
        cause: Exception | None = None
        try:
            result = step()
        except FullpipeError as error:
            message, cause = str(error), error
        except Exception as error:
            who = "" if self._group is None else f"rank {self.rank} "
            advice = "use a writable folder with room for the model."
            message, cause = f"{who}cannot save to {self.folder} ({summarize_error(error)}); {advice}", error
        outcomes: list[Any] = [(result, message)]
        if self._group is not None:
            outcomes *= self._group.size()
            dist.all_gather_object(outcomes, (result, message), group=self._group)
        for _, failure in outcomes:
            if failure is not None:
                raise FullpipeError(failure) from cause
        return [value for value, _ in outcomes]

    def run_on_rank_zero(self, step: Callable[[], Any]) -> Any:
        """Runs `step` on rank 0, and returns its result or raises its failure on every rank."""
        return self.run_on_all_ranks(lambda: step() if self.rank == 0 else None)[0]

    @contextmanager
    def transaction(self, overwrite: bool) -> Iterator[None]:
        """Creates an empty `path`, and on success moves its files into `folder`, replacing old weights. Collective."""
        self.run_on_rank_zero(lambda: self._create(overwrite))
        try:
            yield
        except FullpipeError:
            if self.rank == 0:
                shutil.rmtree(self.path, ignore_errors=True)
            raise
        self.run_on_rank_zero(self._swap_in)

    def check_shared(self) -> None:
        """Raises FullpipeError if this rank cannot see the staging folder that rank 0 created."""
        if not self.path.is_dir():
            raise FullpipeError(f"rank {self.rank} does not see {self.folder}; save to a folder that all ranks share.")

    def old_weight_files(self) -> list[Path]:
        """Returns the files in `folder` that hold or index a model's or an adapter's weights."""
        files = self.folder.iterdir() if self.folder.is_dir() else ()
        return [file for file in files if _WEIGHT_FILE.fullmatch(file.name)]

    def _create(self, overwrite: bool) -> None:
        folder = self.folder
        folder.mkdir(parents=True, exist_ok=True)
        if self.old_weight_files() and not overwrite:
            raise FullpipeError(f"{folder} already holds a model's weights; use another folder or pass overwrite=True.")
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir()

    def _swap_in(self) -> None:
        """Moves the staged files into `folder` in place of its old weights, and removes the staging folder."""
        if self.old_weight_files() and not (self.path / GENERATION_CONFIG_NAME).exists():
            (self.folder / GENERATION_CONFIG_NAME).unlink(missing_ok=True)  # it has the old model's stop tokens
        # The file that loaders start from goes first and returns last, so old and new shards never load as one model.
        for file in sorted(self.old_weight_files(), key=lambda file: file.suffix != ".json"):
            file.unlink()
        entry_points = WEIGHTS_NAME, WEIGHTS_INDEX_NAME, ADAPTER_CONFIG_NAME
        for file in sorted(filter(Path.is_file, self.path.rglob("*")), key=lambda file: file.name in entry_points):
            target = self.folder / file.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # safetensors makes files that only their owner may read
                file.chmod(self.path.stat().st_mode & 0o666)
            file.replace(target)
        shutil.rmtree(self.path)


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Writes a safetensors file. The tensors may share memory."""
    disjoint, pointers = {}, set()
    for key, tensor in tensors.items():
        # A tied weight may be stored under several keys, and safetensors refuses tensors that overlap.
        disjoint[key] = (tensor.clone() if tensor.data_ptr() in pointers else tensor).contiguous()
        pointers.add(tensor.data_ptr())
    save_file(disjoint, path, metadata={"format": "pt", **metadata})


def fsync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


class DtypeCaster:
    """Casts tensors to `dtype` for saving, or without one to their dtype in the source.

    Tensors that transformers keeps in fp32 stay so, such as a router's biases, whose differences bf16 would lose.
    """

    def __init__(self, model: Any, dtype: torch.dtype | None, advice: str = "save the model in") -> None:
        self.dtype = dtype
        self._model, self._advice = model, advice

    def __call__(
        self, key: str, tensor: Tensor, source_dtype: torch.dtype | None = None, names: Iterable[str] = ()
    ) -> Tensor:
        """Returns the tensor cast; integers and 8-bit floats stay. `names` are its names in the model, if not `key`."""
        dtype = self.dtype or source_dtype
        if dtype is None or not tensor.is_floating_point() or tensor.element_size() == 1:
            return tensor
        patterns = compat.fp32_patterns(self._model, dtype)
        if dtype.itemsize < 4 and any(re.search(pattern, name) for pattern in patterns for name in (key, *names)):
            return tensor.float()
        result = tensor.to(dtype)
        if dtype == torch.float16 and (result.isinf() & tensor.isfinite()).any():
            raise FullpipeError(f"{key} has values too large for fp16; {self._advice} bf16 or fp32.")
        return result


@contextmanager
def gather_lazily(tensors: Mapping[str, Tensor]) -> Iterator[Iterator[tuple[str, Tensor]]]:
    """Provides an iterator of (name, full tensor) that all-gathers each tensor only when it is reached.

    Gathers are collective, so those that a rank did not reach run on exit, one at a time, and are dropped. That is how
    a rank that writes nothing takes part, and why a writer's failure leaves no peer waiting.
    """
    gathered = ((name, full_tensor(tensor)) for name, tensor in tensors.items())
    try:
        yield gathered
    except Exception:
        deque(gathered, maxlen=0)
        raise
    deque(gathered, maxlen=0)
