"""Downloading and loading report how far they are."""

from contextlib import contextmanager

import huggingface_hub
import pytest

import fullpipe
from fullpipe.models import library_output
from fullpipe.models.loading import origin
from fullpipe.models.loading.files import ModelFiles
from tests.oracle import tiny


@pytest.fixture
def phases(monkeypatch):
    seen = []

    @contextmanager
    def record(title, total):
        seen.append((title, total, reached := []))
        yield reached.append

    for module in (library_output, origin):
        monkeypatch.setattr(module, "progress", record)
    return seen


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "quantize": "nf4"}], ids=str)
def test_loading_counts_each_weight_once(tmp_path, phases, options):
    model = tiny(blocks=1, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    fullpipe.Pipeline(tmp_path, **options)
    ((title, total, reached),) = phases
    assert (title, total, reached[-1]) == ("loading the weights", model.num_parameters(), total)
    assert len(set(reached)) == len(list(model.parameters()))


@pytest.mark.parametrize("own_bars", [False, True])
def test_a_download_is_shown_unless_the_hub_shows_it(tmp_path, monkeypatch, phases, own_bars):
    def download(name, filename, revision, tqdm_class=None):
        if tqdm_class and filename != "cached":
            with tqdm_class(total=3000, initial=1000, unit="B", desc=filename) as bar:
                bar.update(500)
                bar.update(1500)
        return tmp_path / "commit" / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(library_output, "are_progress_bars_disabled", lambda: not own_bars)
    for filename in ("cached", "model.safetensors"):
        ModelFiles("someone/tiny").fetch(filename)
    shown = [(title.partition(" (")[0], *rest) for title, *rest in phases]
    assert shown == ([] if own_bars else [("downloading someone/tiny/model.safetensors", 3000, [1500, 3000])])
