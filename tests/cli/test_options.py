import pytest
import typer

from prefixq.cli.options import parse_device, parse_duration, parse_size
from prefixq_engine.settings import device_names


@pytest.mark.parametrize(
    ("text", "size"), [("512MiB", 512 << 20), ("1.5 GB", 1_500_000_000), ("2g", 2 << 30), ("100", 100)]
)
def test_a_size_is_decimal_only_if_its_unit_says_so(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("1.5 m", 90), ("12H", 43_200), ("2d", 172_800)]
)
def test_a_duration_is_in_seconds_unless_it_has_a_unit(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("text", ["0", "-1", "soon", "1x"])
def test_what_is_no_positive_amount_is_refused(parse, text):
    with pytest.raises(typer.BadParameter, match="write it like"):
        parse(text)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        *((name, [name]) for name in ("auto", "cpu", "cuda", "cuda:1")),
        ("cuda:0,1,2", ["cuda:0", "cuda:1", "cuda:2"]),
        ("CUDA:2, cuda:0", ["cuda:2", "cuda:0"]),
    ],
)
def test_a_device_may_be_several_gpus(text, names):
    assert device_names(parse_device(text)) == names


@pytest.mark.parametrize(
    "text", ["gpu", "", "cuda:", "cuda:0,", "cuda:-1", "cpu,cuda:0", "0,1", "cuda:0 1", "cuda:1,01"]
)
def test_what_is_no_device_is_refused(text):
    with pytest.raises(typer.BadParameter, match=r"as in cuda:0,1,2|name each once"):
        parse_device(text)
