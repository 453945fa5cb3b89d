import json

import pytest

import prefixq
from prefixq.batches.errors import OptionError
from prefixq.cli.keywords import parse_keywords
from prefixq.store import models
from prefixq_engine.errors import ModelError
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_worker.dispatch.prompter import Prompters
from prefixq_worker.inference.model_info import describe, published_metadata
from tests.support.commands import invoke
from tests.support.processes import CHAT, jsonl
from tests.support.tiny_models import tokenizer_metadata

BODY = {"messages": [{"role": "user", "content": "Hi"}]}


def test_plan_renders_with_the_given_template(llama, tmp_path):
    (tmp_path / "chat.jinja").write_text("\ufeffQ: {{ messages[0].content }}")
    (tmp_path / "in.jsonl").write_bytes(jsonl([{"custom_id": "a", "method": "POST", "url": CHAT, "body": BODY}]))
    result = invoke(
        "plan", tmp_path / "in.jsonl", "--model", llama, "--tokens", "--chat-template", tmp_path / "chat.jinja"
    )
    assert Tokenizer(tokenizer_metadata()).decode(json.loads(result.stdout)["tokens"]["a"]) == "Q: Hi"


def test_each_template_is_published_as_a_model_of_its_own(llama, tmp_path):
    path = tmp_path / "chat.jinja"
    storage, plain = parse_keywords({"data_dir": tmp_path})
    _, replacing = parse_keywords({"chat_template": path})
    database = storage.open_database()
    prompters = Prompters(database)
    published = []
    for working, start in [(plain, ""), (replacing, "A: "), (replacing, "B: "), (replacing, "A: ")]:
        path.write_text(start + "{{ messages[0].content }}")
        _, info = working.describe(str(llama))
        with database.write() as connection:
            pk = models.publish(connection, models.SERVICE, info)
        prompter = prompters[pk]
        published.append((info.fingerprint, prompter.tokenizer.decode(prompter.read(CHAT, BODY, 0)[1])))
    fingerprints, prompts = zip(*published, strict=True)
    assert prompts == ("user\nHi\nassistant\n", "A: Hi", "B: Hi", "A: Hi")
    assert (len(set(fingerprints)), fingerprints[1]) == (3, fingerprints[3])


def test_the_given_template_also_replaces_named_ones(llama):
    file = read_gguf(llama)
    file.metadata["tokenizer.chat_template.tool_use"] = "theirs"
    metadata = published_metadata(file, "ours")
    assert [value for key, value in metadata.items() if "template" in key] == ["ours"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b"", "never reads `messages`"),
        (b"\xff\xfe", "is not UTF-8"),
        (b'{"chat_template": "{{ messages }}"}', "is JSON"),
        (b"\n{{ range .Messages }}{{ .Content }}", r"is not Jinja \(line 2"),
        (b"messages" * 200_000, "has more than"),
    ],
    ids=["missing", "empty", "binary", "json", "go", "huge"],
)
def test_what_is_no_template_is_refused_before_the_model_is_looked_for(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "chat").write_bytes(content)
    with pytest.raises(ModelError, match=f"--chat-template .*{cause}.*give a Jinja file"):
        describe("missing.gguf", None, None, 16, tmp_path / "chat")


def test_pull_checks_the_given_template(llama, tmp_path):
    result = invoke("pull", llama, "--chat-template", tmp_path / "missing.jinja")
    assert (result.exit_code, "missing.jinja cannot be read" in result.stderr) == (2, True)


def test_a_server_takes_no_template_from_a_client():
    with pytest.raises(OptionError, match="a server uses its own template"):
        prefixq.load(url="http://127.0.0.1:1", chat_template="chat.jinja")
