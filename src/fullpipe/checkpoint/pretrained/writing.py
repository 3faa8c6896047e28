"""Write into a hidden folder that all ranks see, and swap its files in once they are whole."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor

from fullpipe.errors import FullpipeError, summarize_error
from fullpipe.models.loading.files import GENERATION_CONFIG_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from fullpipe.models.loading.source import ADAPTER_CONFIG_NAME

T = TypeVar("T")

# An adapter's files count among a model's, since transformers opens a folder that has both as the adapter.
_WEIGHT_FILE = re.compile(
    r"(model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"
    r"|adapter_(model\.safetensors|model\.bin|config\.json)"
)


class StagingFolder:
    """The ranks of `group` write into `path`, and what they wrote becomes part of `folder`."""

    def __init__(self, folder: Path, group: dist.ProcessGroup | None) -> None:
        self.folder, self.path, self._group = folder, folder / ".incomplete", group
        self.rank = 0 if group is None else group.rank()

    def run_on_all_ranks(self, step: Callable[[], T]) -> list[T]:
        """Run a step and give every rank all the results, or raise the first rank's failure on every rank."""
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
        return self.run_on_all_ranks(lambda: step() if self.rank == 0 else None)[0]

    @contextmanager
    def transaction(self, overwrite: bool) -> Iterator[None]:
        """Collective. `path` starts empty, and is swapped in on leaving, unless a step failed."""
        self.run_on_rank_zero(lambda: _prepare(self.path, self.folder, overwrite))
        try:
            yield
        except FullpipeError:
            if self.rank == 0:
                shutil.rmtree(self.path, ignore_errors=True)
            raise
        self.run_on_rank_zero(lambda: _swap_in(self.path, self.folder))

    def check_shared(self) -> None:
        if not self.path.is_dir():
            raise FullpipeError(f"rank {self.rank} does not see {self.folder}; save to a folder that all ranks share.")


def write_safetensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Write through to the disk."""
    apart, starts = {}, set()
    for key, tensor in tensors.items():
        # A tied weight may be stored under several keys, and safetensors refuses tensors that overlap.
        apart[key] = (tensor.clone() if tensor.data_ptr() in starts else tensor).contiguous()
        starts.add(tensor.data_ptr())
    save_file(apart, path, metadata={"format": "pt", **metadata})
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def weight_files(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if _WEIGHT_FILE.fullmatch(file.name)]


def _prepare(staging: Path, folder: Path, overwrite: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if weight_files(folder) and not overwrite:
        raise FullpipeError(f"{folder} already holds a model's weights; use another folder or pass overwrite=True.")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()


def _swap_in(staging: Path, folder: Path) -> None:
    if weight_files(folder) and not (staging / GENERATION_CONFIG_NAME).exists():
        (folder / GENERATION_CONFIG_NAME).unlink(
            missing_ok=True
        )  # it has the stop tokens of the model that is replaced
    # The file that loaders start from goes first and comes back last, so old and new shards never load as one model.
    for file in sorted(weight_files(folder), key=lambda file: file.suffix != ".json"):
        file.unlink()
    files = [file for file in staging.rglob("*") if file.is_file()]
    for file in sorted(files, key=lambda file: file.name in (WEIGHTS_NAME, WEIGHTS_INDEX_NAME, ADAPTER_CONFIG_NAME)):
        target = folder / file.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # safetensors makes files that only their owner may read
            file.chmod(staging.stat().st_mode & 0o666)
        file.replace(target)
    shutil.rmtree(staging)
