import pytest

from fullpipe.errors import FullpipeError
from fullpipe.settings import did_you_mean, read_toml_settings

KEYS = ("memory", "link_latency")


def read(tmp_path, text, **saving):
    (tmp_path / "a.toml").write_text(text, **saving)
    return read_toml_settings(tmp_path / "a.toml", KEYS)


@pytest.mark.parametrize("text", ["link_latency = 1", "Link-Latency = 1", "link.latency = 1", "[link]\nlatency = 1"])
def test_a_key_has_several_spellings(tmp_path, text):
    assert read(tmp_path, text, encoding="utf-16", newline="\r\n") == {"link_latency": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("memroy = 1", r"unknown key 'memroy' \(did you mean 'memory'\?\)"),
        ("memory = 80GB", "not valid TOML.*line 1.*in quotes"),
        ("memory = 1\nMemory = 2", "sets memory twice, to 1 and 2"),
        ("", "is empty"),
    ],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(FullpipeError, match=message):
        read(tmp_path, text)


def test_a_far_name_gets_no_hint():
    assert did_you_mean("zzz", KEYS) == ""
