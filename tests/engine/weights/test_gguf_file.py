import random

import gguf
import numpy as np
import pytest

from prefixq_engine.errors import ModelError
from prefixq_engine.weights.fingerprint import fingerprint
from prefixq_engine.weights.gguf_file import read_gguf
from tests.support.engines import assert_same_answer, complete, load, request
from tests.support.tiny_models import gguf_parts, hf_model, write_gguf

TYPES = [gguf.GGMLQuantizationType.F16, *gguf.quants._type_traits]


def answer(path):
    return complete(load(path), [request(0, [5, 6, 7, 8])])[0]


def random_blocks(kind, rows, columns):
    """The gguf package cannot write most types, but any bytes are a block. Keeps those with modest values."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (4096, size), dtype=np.uint8)
    if kind == gguf.GGMLQuantizationType.NVFP4:
        blocks[:, :4] %= 32
    with np.errstate(all="ignore"):
        usable = blocks[np.abs(gguf.quants.dequantize(blocks, kind)).max(1) < 0.5]
    return usable[np.arange(rows * columns // elements) % len(usable)].reshape(rows, -1)


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.name)
def test_a_quantised_model_answers_as_its_dequantised_twin(kind, tmp_path):
    metadata, tensors = gguf_parts(hf_model("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1))
    raw = {name: random_blocks(kind, *value.shape) for name, value in tensors.items() if value.ndim == 2}
    quantised = write_gguf(tmp_path / "q.gguf", metadata, tensors | {name: (raw[name], kind) for name in raw})
    plain = {name: gguf.quants.dequantize(raw[name], kind) for name in raw}
    assert_same_answer(answer(quantised), answer(write_gguf(tmp_path / "f.gguf", metadata, tensors | plain)), 1e-6)


def test_a_split_model_loads_from_its_first_part_and_names_a_missing_one(llama, tmp_path):
    write_gguf(tmp_path / "m.gguf", *gguf_parts(hf_model("llama")), split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert_same_answer(answer(first), answer(llama), 1e-6)
    with pytest.raises(ModelError, match=f"not the first part.*{first.name}"):
        read_gguf(second)
    third.unlink()
    with pytest.raises(ModelError, match=f"{third.name} is missing"):
        read_gguf(first)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:3000], "truncated"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "little-endian"),
    ],
)
def test_a_broken_file_gets_one_clear_line(llama, damage, message, tmp_path):
    (tmp_path / "m.gguf").write_bytes(damage(llama.read_bytes()))
    with pytest.raises(ModelError, match=f"m.gguf is .*{message}.*;"):
        read_gguf(tmp_path / "m.gguf")


def test_no_damaged_header_escapes_as_another_error(llama, tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(llama.read_bytes())
        data[rng.randrange(4, rng.choice([800, 13000]))] = rng.randrange(256)
        (tmp_path / "m.gguf").write_bytes(data)
        try:
            read_gguf(tmp_path / "m.gguf")
        except ModelError:
            refused += 1
    assert refused > 50


def test_the_fingerprint_follows_the_contents_and_not_the_name(tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    first.write_bytes(b"weights")
    second.write_bytes(b"weights")
    before = fingerprint([first], tmp_path)
    assert before == fingerprint([first], tmp_path) == fingerprint([second], tmp_path)
    first.write_bytes(b"Weights")
    assert fingerprint([first], tmp_path) != before
