from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fullpipe.costs.hardware.units import parse_bandwidth, parse_flops, parse_seconds, parse_size
from fullpipe.errors import FullpipeError


@pytest.mark.parametrize(
    ("parse", "texts", "value"),
    [
        (parse_size, ["80GB", " 80 gb ", "80g", "80G", "0.08 TB", "8e10B", "80_000 MB", "80\u00a0GB"], 80 * 10**9),
        (parse_size, ["80 GiB", "80Gi", "81920mib"], 80 << 30),
        (parse_bandwidth, ["400Gbps", "400gbps", "400 Gb/s", "400 gbit/s", "50GB/s", "50GBps", "50 GB / s"], 50e9),
        (parse_flops, ["989 TFLOPS", "989tflop/s", "989T", "989 TF", "0.989 PFLOPs", "989e12 flops"], 989e12),
        (parse_seconds, ["5us", "5 µs", "5μs", "0.005ms", "5000 ns", "5e-6 s", "5 usec"], 5e-6),
        (parse_seconds, ["0us"], 0),
    ],
)
def test_spellings(parse, texts, value):
    assert {text: parse(text) for text in texts} == dict.fromkeys(texts, value)


@pytest.mark.parametrize(
    ("parse", "text", "fault"),
    [
        (parse_size, "80", "has no unit"),
        (parse_size, 80, "has no unit"),
        (parse_size, "-80GB", "negative"),
        (parse_size, "0GB", "too small"),
        (parse_size, "1e999GB", "too large"),
        (parse_size, "nan GB", "not a number"),
        (parse_size, "1,5GB", "comma"),
        (parse_size, "80GB/s", "does not fit"),
        (parse_bandwidth, "400gb/s", "bits or bytes"),
        (parse_bandwidth, "400GBPS", "bits or bytes"),
        (parse_bandwidth, "400G", "400Gbps .bits. or 50GB/s .bytes."),
        (parse_flops, "inf", "not a number"),
        (parse_seconds, "5m", "does not fit"),
    ],
)
def test_refusals(parse, text, fault):
    with pytest.raises(FullpipeError, match=f"--flag {text!r} .*{fault}"):
        parse(text, "--flag")


@given(st.integers(1, 10**15), st.sampled_from([("B", 1), ("kB", 1e3), ("GB", 1e9), ("GiB", 2**30), ("TiB", 2**40)]))
def test_round_trip(size, unit):
    name, scale = unit
    assert parse_size(f"{size / scale!r} {name}") == size
    assert parse_bandwidth(f"{size} B/s") == parse_bandwidth(f"{8 * size}bps") == size
    assert parse_flops(f"{size / 1e12!r}TFLOPS") == pytest.approx(size)
    assert parse_seconds(f"{size}ns") == pytest.approx(size / 1e9)


@given(st.text("0123456789.,_e-+ kKGiİBbpsſ/µΜuTF", max_size=10))  # noqa: RUF001
def test_any_text_is_read_or_refused(text):
    for parse in (parse_size, parse_bandwidth, parse_flops, parse_seconds):
        with suppress(FullpipeError):
            assert parse(text) >= 0
