import pytest
import typer

from prefixq.cli.options import parse_duration, parse_size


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
