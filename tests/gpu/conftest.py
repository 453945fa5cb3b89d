import pytest

pytest.importorskip("triton")

from prefixq_engine.backends import choice
from tests.support.cards import InterpretedCard


@pytest.fixture
def card(monkeypatch):
    """Engines take it, unless they ask for the CPU."""
    card = InterpretedCard()
    monkeypatch.setattr(choice, "find_card", lambda device: None if device == "cpu" else card)
    return card
