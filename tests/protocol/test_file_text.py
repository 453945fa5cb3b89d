"""A table's text is read right in UTF-8, UTF-16 and Windows-1252, and in any encoding that is named."""

# ruff: noqa: RUF001

import codecs
import gzip
import io
import random
import tracemalloc

import pytest

from prefixq.batches.errors import TableError
from prefixq.protocol.file_text import BLOCK_BYTES, detect_encoding
from tests.support.tables import as_csv, asked

WESTERN = [
    *"é à ü ñ å ø þ ß Ÿ © × ½ ÉÉ ää ÆØÅ àéîõü €€€ £5 20°C µg m² Café naïve Größe “x” it’s ¿Qué?".split(),
    "5 €",
    "é é é",
    "x\xa0y",
    "çà et là",
    "Hyvää päivää",
    "Ei enää arkistoituja tiedostoja",
    "São João não está à venda",
    "charset=windows-1251 é",
]
ONLY_UNICODE = ["😊😊", "→←∑∫√", "Ã©", "да", "中", "\x85\u2028é", "e\u0301\u0301\u0301"]
RUSSIAN = ["Заказ пришёл вовремя, спасибо", "Упаковка была повреждена", "Не могу войти в личный кабинет"]
GREEK = ["Η παραγγελία έφτασε εγκαίρως", "Η συσκευασία ήταν κατεστραμμένη", "Δεν μπορώ να συνδεθώ στον λογαριασμό"]
ASCII_ROWS = ["a" * 1000] * (BLOCK_BYTES // 1000 + 1)


def table(texts):
    return as_csv([["id", "text"], *enumerate(texts)])


def read(content, encoding=None):
    return list(asked(content, "{text}", encoding=encoding).values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("rows", [1, 200])
def test_western_text_is_read_right_however_little_of_it_there_is(encoding, rows):
    for text in WESTERN:
        assert read(table([text] * rows).encode(encoding)) == [text] * rows
        assert read(as_csv([["text"], *[[text]] * rows]).encode(encoding)) == [text] * rows


def test_a_table_of_nothing_but_accents_is_still_western():
    assert read(table(WESTERN).encode("cp1252")) == WESTERN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_read_right_however_odd_it_looks(encoding):
    for text in ONLY_UNICODE + RUSSIAN:
        assert read(table([text]).encode(encoding)) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_counts_for_more_than_the_option(encoding):
    content = ("\ufeff😊," + table(["é"]).replace("\n0,", "\n,0,")).encode(encoding)
    assert read(content, encoding="cp1251") == ["é"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_one_accent_at_the_end_of_a_long_file_is_found(encoding, pack):
    assert read(pack(table([*ASCII_ROWS, "Café"]).encode(encoding)))[-1] == "Café"


def test_a_utf8_line_that_is_longer_than_the_sample_is_read_right():
    for padding in ("", "a", "aa"):
        text = padding + "中" * BLOCK_BYTES
        assert read(table([text]).encode()) == [text]


@pytest.mark.parametrize(("texts", "encoding"), [(RUSSIAN, "cp1251"), (RUSSIAN, "koi8-r"), (GREEK, "cp1253")])
def test_another_alphabet_is_read_in_the_encoding_that_is_given(texts, encoding):
    assert read(table(texts).encode(encoding), encoding) == texts


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r"])
@pytest.mark.parametrize("text", [*RUSSIAN, "Привет", "Где мой чек?"])
def test_another_alphabet_is_never_taken_for_western_text(text, encoding):
    with pytest.raises(TableError, match=r"not Western European.*--encoding, such as cp1251"):
        read(table(["Hello", text]).encode(encoding))


def test_valid_utf8_is_never_taken_for_windows_1252_however_odd_its_characters():
    rng = random.Random(0)
    alphabet = [*"ab ,1", *map(chr, range(0xA0, 0x180)), *"€™…→😊中я"]
    for _ in range(1000):
        text = "".join(rng.choices(alphabet, k=rng.choice([1, 2, 5, 40])))
        assert detect_encoding(io.BytesIO(text.encode())) == "utf-8" or text.isascii()


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le", "utf-32"])
def test_the_option_names_any_encoding(encoding):
    assert read(table(["注文が届きません"]).encode(encoding), encoding) == ["注文が届きません"]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (b"id,text\n1,caf\xc3\xa9\n2,caf\xe9\n", 3),
        (b"id,text\n1,caf\xe9\n2,caf\xc3\xa9\n", 2),
        (b"id,text\n1,caf\xc3\xa9 and caf\xe9\n", 2),
        (b"id,text\n" + b"1,caf\xe9\n" * 200_000 + b"2,caf\xc3\xa9\n", 2),
        ("id,text\n1,Заказ".encode()[:-1], 2),
        (codecs.BOM_UTF8 + b"id,text\n1,caf\xe9\n", 2),
    ],
    ids=["utf-8 first", "utf-8 last", "in one line", "far apart", "cut off", "behind a mark"],
)
def test_utf8_mixed_with_other_bytes_is_refused_with_the_line(content, line):
    with pytest.raises(TableError, match="not valid UTF-8") as refusal:
        read(content)
    assert refusal.value.line == line


def test_damaged_utf16_is_not_taken_for_another_encoding():
    with pytest.raises(TableError, match="not valid utf-16"):
        read(table(["a"]).encode("utf-16")[:-1])


def test_a_large_file_takes_no_more_memory_than_a_few_blocks():
    row = ("1," + "a" * 1000 + "é\n").encode("cp1252")
    file = io.BytesIO(gzip.compress(row * (24 * BLOCK_BYTES // len(row)), compresslevel=1))
    tracemalloc.start()
    try:
        assert detect_encoding(file) == "cp1252"
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * BLOCK_BYTES
