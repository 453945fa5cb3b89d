import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from benchmarks.workloads import prose
from prefixq_engine.errors import ModelError, PromptError
from prefixq_engine.text.tokenizers import byte_pairs, token_cache
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.weights.gguf_file import read_gguf
from tests.support.engines import SHARED, needs_shared
from tests.support.tiny_models import END_OF_TEXT, IM_END, IM_START, THINK, hf_tokenizer, tokenizer_metadata


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(tokenizer_metadata())


def sentence_pieces(pieces):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    fields = {"model": "llama", "tokens": tokens, "scores": [0.0] * 259 + list(pieces.values())}
    fields["token_type"] = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()}), tokens


@needs_shared
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_llama_cpps_test_sets(name):
    path = SHARED / "vocab" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(read_gguf(path).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, ids in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        tokens = tokenizer.encode(text, add_bos=False).tolist()
        assert tokens == list(map(int, ids.split()))
        assert tokenizer.decode(tokens) == (" " + text if text and tokenizer.space_prefix else text)


@pytest.mark.parametrize("text", ["In Lisbon the nurse's 2024 bill", "  a\r\n\tb  ", "\x00 é 🦙 \u2028", "<|im_", ""])
def test_text_is_cut_as_by_the_original_tokenizer_and_comes_back_whole(tokenizer, text):
    assert tokenizer.encode(text).tolist() == hf_tokenizer().encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_merges_are_indexed_only_for_encoding_and_once_for_all_threads(monkeypatch):
    usable_merges = Mock(wraps=byte_pairs.usable_merges)
    monkeypatch.setattr(byte_pairs, "usable_merges", usable_merges)
    texts = [f"Question {number}" for number in range(8)]
    expected = [hf_tokenizer().encode(text).ids for text in texts]

    tokenizer = Tokenizer(tokenizer_metadata())
    assert [tokenizer.decode(tokens) for tokens in expected] == texts
    assert usable_merges.call_count == 0
    with ThreadPoolExecutor(len(texts)) as threads:
        assert [tokens.tolist() for tokens in threads.map(tokenizer.encode, texts)] == expected
    assert usable_merges.call_count == 1


def test_long_texts_are_cut_as_by_the_original_tokenizer_though_their_beginning_is_remembered(tokenizer):
    rubric = prose(random.Random(0), 100)
    for text in (rubric + " One.", rubric + "s", rubric[:1000] + "x" * 5000 + rubric):
        assert tokenizer.encode(text).tolist() == hf_tokenizer().encode(text).ids


@pytest.mark.parametrize("before", ["Done.", "Done!?", "Done. ", "<", "<|im_end|", ""])
def test_a_marker_is_one_token_whatever_stands_before_it(tokenizer, before):
    assert tokenizer.encode(f"{before}<|im_end|>").tolist() == [*tokenizer.encode(before), IM_END]


def test_a_user_defined_token_is_one_token_and_visible_where_a_control_token_is_not(tokenizer):
    assert tokenizer.encode("<|im_start|><think>").tolist() == [IM_START, THINK]
    assert tokenizer.decode([IM_START, THINK]) == "<think>"


def test_the_longest_special_token_wins():
    metadata = tokenizer_metadata()
    metadata["tokenizer.ggml.tokens"][END_OF_TEXT] = "<think>x"
    assert Tokenizer(metadata).encode("<think>x<think>").tolist() == [END_OF_TEXT, THINK]


def test_end_tokens_are_the_declared_ones_and_every_end_marker():
    assert Tokenizer(tokenizer_metadata(eot_token_id=40, eom_token_id=41)).end_tokens == {IM_END, END_OF_TEXT, 40, 41}


def with_tokens(texts, kind=1, **changes):
    """The tiny models' tokenizer with further tokens of one type, and all its spellings."""
    plain = tokenizer_metadata()
    tokens = plain["tokenizer.ggml.tokens"] + texts
    types = plain["tokenizer.ggml.token_type"] + [kind] * len(texts)
    return Tokenizer(tokenizer_metadata(tokens=tokens, token_type=types, **changes)), tokens


@pytest.mark.parametrize("kind", [1, 3, 4])
def test_end_markers_are_known_whatever_their_type(kind):
    markers = ["<end_of_turn>", "<|file_sep|>", "<|fim_pad|>", "<|repo_name|>"]
    tokenizer, tokens = with_tokens([*markers, "<start_of_turn>", "<|fim_prefix|>"], kind)
    assert {tokens[token] for token in tokenizer.end_tokens} == {"<|im_end|>", "<|endoftext|>", *markers}
    encoded = tokenizer.encode("<start_of_turn><end_of_turn>")
    assert [tokens[token] for token in encoded] == ["<start_of_turn>", "<end_of_turn>"]


def test_declared_ids_end_an_answer_in_place_of_the_usual_spelling():
    tokenizer, _ = with_tokens(["<|file_sep|>"], fim_sep_token_id=40, eos_token_ids=[41, 1 << 20])
    assert tokenizer.end_tokens == {IM_END, END_OF_TEXT, 40, 41}


def test_harmonys_end_of_a_channel_does_not_end_the_answer():
    tokenizer, tokens = with_tokens(["<|end|>", "<|return|>", "<|call|>"], 3)
    assert {tokens[token] for token in tokenizer.end_tokens - {IM_END, END_OF_TEXT}} == {"<|return|>", "<|call|>"}


def test_an_ordinary_word_that_spells_the_end_of_a_sequence_stays_text_in_a_prompt(tokenizer):
    assert with_tokens(["</s>"])[0].encode("</s>").tolist() == tokenizer.encode("</s>").tolist()


@pytest.mark.parametrize(("pre", "composes"), [("qwen2", True), ("qwen35", True), ("lfm2", False), ("kormo", False)])
def test_a_prompt_is_composed_where_the_original_tokenizer_does_so_and_a_choice_never(pre, composes):
    tokenizer = Tokenizer(tokenizer_metadata(pre=pre))
    decomposed = "Tie\u0302\u0301ng \u09dc"
    assert tokenizer.decode(tokenizer.encode(decomposed)) == ("Ti\u1ebfng \u09a1\u09bc" if composes else decomposed)
    assert tokenizer.decode(tokenizer.encode_fragment(decomposed)) == decomposed


def test_a_missing_splitting_is_taken_from_the_architecture_or_refused():
    unnamed = tokenizer_metadata(pre="default")
    text = "camelCase 12345"
    expected = Tokenizer(tokenizer_metadata(pre="gpt-4o")).encode(text).tolist()
    assert Tokenizer(unnamed | {"general.architecture": "gpt-oss"}).encode(text).tolist() == expected
    with pytest.raises(ModelError, match="pre is 'default', which is not supported"):
        Tokenizer(unnamed | {"general.architecture": "llama"})


def test_gemma_puts_no_space_before_a_text_though_its_file_does_not_say_so():
    tokenizer, tokens = sentence_pieces({"▁": -9.0, "a": -9.0, "<start_of_turn>": 0.0})
    assert [tokens[token] for token in tokenizer.encode("a<start_of_turn>a")] == ["<s>", "a", "<start_of_turn>", "a"]


@pytest.mark.parametrize("text", ["Hi", "<|im_start|>Hi"])
def test_there_is_exactly_one_bos(tokenizer, text):
    assert Tokenizer(tokenizer_metadata(add_bos_token=True)).encode(text).tolist() == [
        IM_START,
        *tokenizer.encode("Hi"),
    ]


def test_a_lone_surrogate_is_named(tokenizer):
    with pytest.raises(PromptError, match=r"lone surrogate \(U\+D83E\)"):
        tokenizer.encode("half \ud83e")


def test_sentence_pieces_merge_by_score_then_from_the_left_and_fall_back_to_bytes():
    tokenizer, tokens = sentence_pieces(
        {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "aa": -3.0}
    )
    encoded = tokenizer.encode("abc aaa é</s>a")
    expected = ["<s>", "▁", "a", "bc", "▁", "aa", "a", "▁", "<0xC3>", "<0xA9>", "</s>", "▁", "a"]
    assert [tokens[token] for token in encoded] == expected
    assert tokenizer.decode(encoded) == " abc aaa é a"


@pytest.mark.parametrize("space", [" ", "▁"], ids=["llama.cpp", "ollama"])
def test_gemmas_runs_of_spaces_are_taken_longest_first_and_come_back_as_spaces(space):
    fields = {"model": "llama", "tokens": ["a", "▁", space * 2, space * 3], "token_type": [1, 1, 4, 4]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    tokenizer = Tokenizer(metadata | {"general.architecture": "gemma3", "tokenizer.ggml.eos_token_id": -1})
    tokens = tokenizer.encode("a     a", add_bos=False).tolist()
    assert (tokens, tokenizer.decode(tokens)) == ([0, 3, 2, 0], "a     a")


def gemma4(**changes):
    special = {"<eos>": 3, "<bos>": 3, "<turn|>": 3, "<|tool_response>": 4, "</s>": 4}
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab\n", "▁a", "ab", "a▁", "\n\n\n", "b\n"]
    fields = {"model": "gemma4", "tokens": tokens, "token_type": [*special.values()] + [6] * 256 + [1] * 9}
    fields |= {"merges": ["a b", "▁ a", "a ▁", "b \n"], "bos_token_id": 1, "eos_token_id": 0} | changes
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()}), tokens


@pytest.mark.parametrize("names", [{}, {"model": "llama", "pre": "gemma4"}], ids=["llama.cpp", "ollama"])
def test_gemma4_merges_by_rank_within_lines_and_always_has_a_bos(names):
    tokenizer, tokens = gemma4(add_bos_token=False, **names)
    encoded = tokenizer.encode("a ab é b\n\n\na\n\n")
    expected = ["<bos>", "a▁", "ab", "▁", "<0xC3>", "<0xA9>", "▁", "b", "\n\n\n", "a", "\n", "\n"]
    assert [tokens[token] for token in encoded] == expected
    assert tokenizer.decode(encoded) == "a ab é b\n\n\na\n\n"


def test_gemma_ends_at_its_own_markers_and_not_at_an_html_tag():
    tokenizer, tokens = gemma4()
    assert {tokens[token] for token in tokenizer.end_tokens} == {"<eos>", "<turn|>", "<|tool_response>"}


def test_sentence_pieces_may_span_a_space():
    tokenizer, tokens = sentence_pieces({"▁": -9.0, "a": -9.0, "a▁": -1.0})
    assert [tokens[token] for token in tokenizer.encode("a a", add_bos=False)] == ["▁", "a▁", "a"]


def test_a_long_text_that_fits_is_never_refused_and_one_that_cannot_is_not_counted_to_its_end(tokenizer):
    text = prose(random.Random(0), 100) * 60
    assert len(text) > 1 << 18
    length = len(tokenizer.encode(text))
    assert tokenizer.fewest_tokens(text, room=length) <= length
    assert length < tokenizer.fewest_tokens(text * 3, room=length) < 1.5 * length


def test_megabytes_of_padding_are_refused_though_their_tokens_might_fit():
    tokenizer, _ = sentence_pieces({"a" * 2**power: -1.0 for power in range(8)})
    with pytest.raises(PromptError, match="this model takes 1,048,576"):
        tokenizer.fewest_tokens("a" * (2 << 20), room=32_768)


@pytest.mark.parametrize("fields", [{}, {"model": "gemma4"}, {"model": "llama"}], ids=str)
def test_what_a_tokenizer_remembers_is_bounded_in_bytes(fields, monkeypatch):
    monkeypatch.setattr(token_cache, "CACHE_BYTES", 20_000)
    monkeypatch.setattr("prefixq_engine.text.tokenizers.tokenizer.CACHE_BYTES", 20_000)
    tokenizer = Tokenizer(tokenizer_metadata() | {f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    texts = [" ".join(f"{line}x{word}y a" for word in range(200)) for line in range(40)]
    first = tokenizer.encode(texts[0]).tolist()
    tracemalloc.start()
    for text in texts:
        tokenizer.encode(text)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 100_000
    assert tokenizer.encode(texts[0]).tolist() == first
