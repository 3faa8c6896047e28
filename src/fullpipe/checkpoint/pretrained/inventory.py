"""What a whole model needs of its source when it is saved, beyond the weights that it has loaded."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fullpipe.checkpoint.pretrained.own_files import CARD_FILES
from fullpipe.checkpoint.pretrained.side_files import fetch_side_files
from fullpipe.errors import FullpipeError
from fullpipe.models import compat
from fullpipe.models.classifiers import is_classifier
from fullpipe.models.loading.digests import tensors_digest
from fullpipe.models.loading.files import ModelFiles
from fullpipe.models.loading.shards import SafetensorsCheckpoint
from fullpipe.models.loading.source import is_config_only, repo_or_folder


class SourceLostError(FullpipeError):
    """A model cannot be saved whole, because its source has moved or changed."""


@dataclass(frozen=True)
class SourceInventory:
    """A local source's side files, and the tensors that the model does not load, such as a vision tower's."""

    files: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    digest: str | None = None  # of those tensors

    @classmethod
    def take(cls, source: str, model: Any) -> "SourceInventory | None":
        """None for a model on the hub, whose commit cannot change."""
        with suppress(FullpipeError):
            if ModelFiles(repo_or_folder(source)).folder:
                files = [name for name in fetch_side_files(source)[0] if name not in CARD_FILES]
                tensors = [] if is_config_only(source) or is_classifier(model) else _unloaded(source, model)
                return cls(files, tensors, tensors_digest(source, tensors) if tensors else None)
        return None

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.tensors)

    def check(self, source: str) -> None:
        files = ModelFiles(repo_or_folder(source))
        if lost := [name for name in self.files if not files.try_fetch(name)]:
            raise FullpipeError(f"it lacks {', '.join(lost)}.")
        if self.tensors and files.folder and tensors_digest(source, self.tensors) != self.digest:
            raise FullpipeError(
                f"its tensors that were not trained, such as {self.tensors[0]}, are gone or have changed."
            )


def is_missing_folder(source: str | None) -> bool:
    """Whether it names a folder that no longer exists."""
    return source is not None and Path(source).is_absolute() and not Path(source).exists()


def _unloaded(source: str, model: Any) -> list[str]:
    shards = SafetensorsCheckpoint(ModelFiles(source))
    conversions = compat.plan_conversions(model, model.state_dict(), shards).values()
    loaded = {key for conversion in conversions for key in conversion.keys}
    return [key for key in shards if key not in loaded]
