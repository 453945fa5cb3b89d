"""What a release offered is still offered. Additions pass; a removal, a renaming or a reordering fails.

`python -m tests.support.record_release` writes a release's interface.json. Never edit one.
"""

import json
from pathlib import Path

import pytest

from tests.support import interface

RECORDS = sorted((Path(__file__).parent / "fixtures").glob("*/interface.json"))


@pytest.fixture(params=RECORDS, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


@pytest.mark.parametrize("part", interface.PARTS_OF_THE_SOURCE, ids=lambda part: part.__name__)
def test_the_source_keeps_the_released_names(released, part):
    assert interface.lost(released[part.__name__], part()) == []


@pytest.mark.parametrize("part", interface.PARTS_OF_A_SERVER, ids=lambda part: part.__name__)
def test_a_server_keeps_the_released_names(released, part, server):
    assert interface.lost(released[part.__name__], part(server)) == []


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        (lambda a, b=1, c=2: None, True),
        (lambda a=0, b=1: None, True),
        (lambda a: None, False),
        (lambda a, renamed=1: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_only_a_signature_that_takes_every_released_call_passes(later, compatible):
    released = {"function": interface.parameter_facts(lambda a, b=1: None)}
    losses = interface.lost(released, {"function": interface.parameter_facts(later)})
    assert (losses == []) == compatible
