import json
import random
import uuid

import pytest

from benchmarks.workloads import batch, prose
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import as_tokens
from prefixq_worker.dispatch.plan import make_plan
from tests.support.commands import invoke
from tests.support.engines import SHARED, needs_shared, trie_size
from tests.support.processes import jsonl, line
from tests.support.tiny_models import tokenizer_metadata

RNG = random.Random(0)
RUBRIC, DOCUMENTS = prose(RNG, 60), [prose(RNG, 40) for _ in range(50)]


def plan(model, lines, tmp_path, *options):
    (tmp_path / "in.jsonl").write_bytes(jsonl(lines))
    result = invoke("plan", tmp_path / "in.jsonl", "--model", model, *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout) if options else result.stdout


def plan_of(texts):
    tokenizer = Tokenizer(tokenizer_metadata())
    return make_plan(tokenizer, [("", tokenizer.encode(text)) for text in texts], as_tokens([]))


@needs_shared
@pytest.mark.parametrize(
    ("name", "prompt", "optimum"),
    [("classify", 184_175, 9791), ("docqa", 115_264, 16_172), ("agent", 81_872, 15_538), ("samples", 148_056, 6164)],
)
def test_the_reference_workloads_have_their_known_optimum(name, prompt, optimum, tmp_path):
    result = plan(SHARED / "models/qwen35.gguf", batch(name), tmp_path, "--json")
    assert (result["prompt_tokens"], result["optimum_tokens"]) == (prompt, optimum)


def test_it_gives_the_tokens_the_groups_and_the_lines_that_would_fail(llama, tmp_path):
    lines = [*batch("classify"), line("bad", temperature=9), line("\x1b[2J", "\x1b[2J", cache_prompt=False)]
    result = plan(llama, lines, tmp_path, "--json", "--tokens")
    unshared = result["tokens"].pop("\x1b[2J")
    assert result["optimum_tokens"] == trie_size(result["tokens"].values()) + len(unshared)
    assert [group["requests"] for group in result["groups"]] == [48, 48]
    assert (list(result["failed"]), result["findings"]) == (["bad"], [])
    drawn = plan(llama, [*lines, *(line(f"e{n}", "\x1b[2J" * 300) for n in range(9))], tmp_path)
    assert all(part in drawn for part in ("├─ ", "urgency", "1 lines would fail", "1 requests share nothing"))
    assert "\x1b" not in drawn


def test_the_table_options_shape_every_request(llama, tmp_path):
    (tmp_path / "in.csv").write_text("text\na\nb\nc\n")
    (tmp_path / "rubric.txt").write_text("Be fair.\n")
    options = ("--prompt", "@{text}", "--system", f"@{tmp_path}/rubric.txt", "--limit", 2)
    result = invoke("plan", tmp_path / "in.csv", "--model", llama, "--tokens", *options)
    system = {"role": "system", "content": "Be fair."}
    lines = [line(at, messages=[system, {"role": "user", "content": text}]) for at, text in ((1, "@a"), (2, "@b"))]
    assert json.loads(result.stdout)["tokens"] == plan(llama, lines, tmp_path, "--tokens")["tokens"]


@pytest.mark.parametrize(
    ("cause", "varying", "shared"),
    [
        ("a timestamp", lambda n: f"2030-01-02T10:{n // 60:02}:{n % 60:02}Z", lambda n: RUBRIC),
        ("a timestamp", lambda n: f"{n // 100}:{n // 10 % 10}0", lambda n: RUBRIC),
        ("an id", lambda n: str(uuid.UUID(int=RNG.getrandbits(128))), lambda n: RUBRIC),
        ("text that varies", lambda n: prose(RNG, 1), lambda n: DOCUMENTS[n % 50]),
    ],
)
@pytest.mark.slow
def test_it_names_what_breaks_sharing_and_what_moving_it_would_save(cause, varying, shared):
    parts = [(varying(n), shared(n), prose(RNG, 2)) for n in range(600)]
    broken = plan_of(f"You label tickets. {early}\n{common}\n{own}" for early, common, own in parts)
    mended = plan_of(f"You label tickets.\n{common}\n{own} {early}" for early, common, own in parts)
    (finding,) = broken.findings
    assert (finding.cause, mended.findings) == (cause, [])
    assert finding.position < 40
    assert finding.saved_tokens == pytest.approx(broken.optimum_tokens - mended.optimum_tokens, rel=0.1)
    assert f"then share {finding.shared_tokens:,} tokens: move it to the end to save" in finding.advice


def test_it_finds_a_few_copies_of_a_long_text_among_many_lines_and_a_short_one_before_long_ones():
    manual = prose(RNG, 200)
    texts = [f"Customer {n % 8}\n{manual}\n{n} {uuid.UUID(int=RNG.getrandbits(128))} {n**9}" for n in range(3000)]
    assert plan_of(texts).findings[0].shared_tokens > 3000
    noise = [" ".join(str(RNG.random()) for _ in range(150)) for _ in range(50)]
    assert plan_of(f"{n} {RUBRIC[:900]} {text}" for n, text in enumerate(noise)).findings[0].position < 5


def test_it_goes_by_the_share_of_the_work_and_not_by_length(llama, tmp_path):
    def findings(*options):
        return json.loads(invoke("plan", tmp_path / "in.csv", "--model", llama, "--json", *options).stdout)["findings"]

    (tmp_path / "in.csv").write_text("text\n" + "".join(f"{uuid.UUID(int=RNG.getrandbits(128))}\n" for _ in range(200)))
    question = "Is the printer late because the price had changed?"
    assert len(Tokenizer(tokenizer_metadata()).encode(question)) < 30
    (finding,) = findings("--prompt", f"{{text}} {question}")
    assert finding["saved_tokens"] > 150 * finding["shared_tokens"]
    assert findings("--prompt", f"{question} {{text}}") == []
    asked = [f"--ask=q{number}={number} {question}" for number in range(3)]
    assert findings("--prompt", "{text} {text}", *asked) == [], "each text is shared by its questions"


def test_it_promises_only_what_the_first_move_saves_and_names_the_next_difference():
    plan = plan_of(f"{n:04} {RUBRIC[:600]} {n:04} {RUBRIC[600:]}" for n in range(200))
    assert plan.findings[0].saved_tokens < 0.2 * plan.optimum_tokens
    assert "They differ again at token" in plan.findings[0].advice
