"""Only state that a cold run would have produced is restored, unless the operator asks for more."""

import pytest
from safetensors import safe_open

from prefixq_engine.numerics import KNOWN, Numerics
from tests.support.engines import SIXTEEN_BITS, assert_same_answer, complete, load, rounding_error
from tests.support.stores import Site, text, with_endings

PREFIX = text(0, 600)


def stored_types(site):
    types = set()
    for path in site.files():
        with safe_open(path, "np") as part:
            types |= {part.get_slice(name).get_dtype() for name in part.offset_keys() if "keys" in name}
    return types


@pytest.mark.parametrize(("writer", "stored", "reader"), [("auto", "F16", "float32"), ("float32", "F32", "auto")])
def test_other_numerics_are_passed_over_with_one_warning(model, writer, stored, reader, tmp_path, caplog):
    site = Site(model, tmp_path)
    site.restart(dtype=writer).run(with_endings(PREFIX, 0, 1))
    assert stored_types(site) == {stored}
    site.restart(dtype=reader).run(with_endings(text(1, 600), 0))
    assert "--inexact-checkpoints" not in caplog.text

    assert site.run(with_endings(PREFIX, 2, 3)) == 640
    site.run(with_endings(PREFIX[:300], 4))
    assert caplog.text.count("--inexact-checkpoints") == 1
    for dtype in (reader, writer):  # Each now has a checkpoint of its own.
        assert site.restart(dtype=dtype).run(with_endings(PREFIX, 5)) == 20
    assert caplog.text.count("--inexact-checkpoints") == 1


def test_another_instruction_set_is_other_numerics(llama, tmp_path):
    site = Site(llama, tmp_path).restart(dtype="auto")
    own = site.engine.backend.numerics
    site.engine.backend.numerics = next(each for each in KNOWN if each.repeatable and each != own)
    site.connect().run(with_endings(PREFIX, 0, 1))
    assert site.restart(dtype="auto", inexact=True).run(with_endings(PREFIX, 2)) == 20
    assert site.restart(dtype="auto").run(with_endings(PREFIX, 2)) == 620


@pytest.mark.parametrize(("writer", "reader"), [("auto", "float32"), ("float32", "auto")])
def test_what_descends_from_an_inexact_checkpoint_says_so_and_is_never_stored(model, writer, reader, tmp_path):
    site = Site(model, tmp_path)
    site.restart(dtype=writer).run(with_endings(PREFIX, 0, 1))
    files = site.files()

    longer = with_endings(PREFIX + text(1, 600), 2, 4, n=2)
    site.restart(dtype=reader, inexact=True).run(longer)
    assert sum(answer.restored_tokens for answer in site.answers) == 600
    assert {answer.numerics for answer in site.answers} == {site.engine.backend.numerics.name() + "-inexact"}
    assert rounding_error(model, longer, site.answers[::2]) < SIXTEEN_BITS
    assert site.files() == files

    # This one is too short for the checkpoint. It does not touch the inexact state, though that is in memory.
    short = with_endings(PREFIX[:100], 6)
    assert site.run(short) == 120
    assert_same_answer(site.answers[0], complete(load(model, dtype=reader), short)[0])


def test_released_numerics_keep_their_names():
    names = {"v1-float32", "v1-float16", "v1-bfloat16", "v2-float16-avx2", "v2-float16-avx512_vnni"}
    assert names <= set(map(Numerics.name, KNOWN))
