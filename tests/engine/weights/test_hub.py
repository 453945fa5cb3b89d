"""Downloads, by the real client from a hub on loopback."""

import json

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from prefixq_engine.errors import ModelError
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_engine.weights.source import resolve, update
from tests.support.commands import invoke
from tests.support.hub import REPO, serving_hub
from tests.support.tiny_models import hf_model, hf_tokenizer

NAME = f"{REPO}:Q8_0"
FILE = "M-Q8_0.gguf"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving_hub(monkeypatch, tmp_path) as running:
        yield running


def updated(spelling):
    with update(spelling) as path:
        return path.read_bytes()


def test_a_name_means_the_same_file_until_it_is_pulled(hub, llama):
    hub.commit({FILE: b"first", "M-F16.gguf": b"other"})
    first = resolve(NAME)
    hub.commit({FILE: llama.read_bytes(), "M-F16.gguf": b"other"})
    hf_hub_download(REPO, FILE)  # Another program moves the cache's `main`.
    requests = hub.requests
    assert resolve(NAME) == resolve(f"hf.co/{REPO}:q8_0") == first
    assert (first.read_bytes(), hub.requests) == (b"first", requests)

    pulled = invoke("pull", NAME)
    assert (pulled.exit_code, pulled.stdout) == (0, f"{resolve(NAME)}\n")
    assert resolve(NAME).read_bytes() == llama.read_bytes()


def test_a_pull_that_is_refused_keeps_the_earlier_file(hub):
    hub.commit({FILE: b"first"})
    resolve(NAME)
    hub.commit({FILE: b"damaged"})
    assert "is not a GGUF file" in invoke("pull", NAME).stderr
    assert resolve(NAME).read_bytes() == b"first"


def test_a_file_that_was_downloaded_without_a_record_stays_too(hub):
    hub.commit({FILE: b"first"})
    hf_hub_download(REPO, FILE)
    hub.commit({FILE: b"second"})
    assert resolve(NAME).read_bytes() == b"first"


def test_a_kept_file_is_spared_by_pruning_and_comes_back_if_deleted(hub, tmp_path):
    hub.commit({FILE: b"first"})
    path = resolve(NAME)
    hub.commit({FILE: b"second"})
    cache = scan_cache_dir(tmp_path / "hub")
    [[revision]] = [repo.revisions for repo in cache.repos]
    assert revision.refs
    assert not cache.warnings
    path.resolve().unlink()
    path.unlink()
    assert resolve(NAME).read_bytes() == b"first"


def test_a_revision_is_a_commit_a_tag_or_a_branch(hub):
    first = hub.commit({FILE: b"first"}, ref="v1.0")
    hub.commit({"New-Q8_0.gguf": b"proposed"}, ref="refs/pr/1")
    hub.commit({FILE: b"newest"})
    expected = {f"@{first}": b"first", "@v1.0": b"first", "@refs/pr/1": b"proposed", "": b"newest"}
    assert {ending: resolve(NAME + ending).read_bytes() for ending in expected} == expected
    assert updated(f"{NAME}@v1.0") == b"first"
    with pytest.raises(ModelError, match="has no revision v2; name a branch"):
        resolve(f"{NAME}@v2")
    hub.is_down = True
    with pytest.raises(ModelError, match="check the network"):
        resolve(f"{NAME}@v2")


def test_without_the_hub_another_revision_does_not_stand_in_for_the_main_branch(hub):
    hub.commit({FILE: b"proposed"}, ref="refs/pr/1")
    resolve(f"{NAME}@refs/pr/1")
    hub.is_down = True
    assert resolve(f"{NAME}@refs/pr/1").read_bytes() == b"proposed"
    with pytest.raises(ModelError, match="check the network"):
        resolve(NAME)


def test_only_one_copy_of_the_model_is_downloaded(hub):
    parts = [f"F16/M-F16-0000{part}-of-00002.gguf" for part in (1, 2)]
    copies = [FILE, "M-Q8_0-00001-of-00002.gguf", "M-Q8_0-00002-of-00002.gguf"]
    hub.commit({name: name.encode() for name in [*copies, *parts, "mtp-Q8_0.gguf", "imatrix.gguf"]})
    assert resolve(NAME).name == FILE
    assert resolve(f"{REPO}:F16").read_text() == parts[0]
    assert hub.downloaded == [FILE, *parts]


def test_safetensors_are_downloaded_with_their_pooling_and_converted(hub, tmp_path):
    hf_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    needed = {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()} | {
        "tokenizer.json": hf_tokenizer().to_str().encode(),
        "modules.json": b'[{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]',
        "1_Pooling/config.json": b'{"pooling_mode": "mean"}',
    }
    hub.commit(needed | {"onnx/config.json": b"{}", "README.md": b"text"})
    assert read_gguf(resolve(REPO)).get("pooling_type") == 1
    assert sorted(hub.downloaded) == sorted(needed)


@pytest.mark.parametrize(
    ("config", "message"),
    [({"model_type": "phi3"}, "phi3 model.*use a GGUF"), ({"quantization_config": {"bits": 4}}, "is quantised")],
)
def test_safetensors_that_cannot_be_converted_are_refused_after_their_config(hub, config, message):
    config = json.dumps({"model_type": "llama"} | config).encode()
    hub.commit({"added_tokens.json": b"{}", "config.json": config, "model.safetensors": b"large"})
    for _ in range(2):
        with pytest.raises(ModelError, match=message):
            resolve(REPO)
    assert hub.downloaded == ["config.json"]


def test_a_gated_or_missing_repository_names_the_token(hub, monkeypatch):
    hub.commit({FILE: b"first"})
    hub.token = "hf_right"
    with pytest.raises(ModelError, match=r"no such repository.*HF_TOKEN"):
        resolve("owner/other:Q8_0")
    with pytest.raises(ModelError, match=r"is gated.*HF_TOKEN"):
        resolve(NAME)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(ModelError, match="set HF_TOKEN to a valid token"):
        resolve(NAME)
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    assert resolve(NAME).read_bytes() == b"first"


@pytest.mark.parametrize("offline", [False, True])
def test_without_the_hub_a_file_of_an_older_commit_is_found(hub, offline, monkeypatch, caplog):
    hub.commit({FILE: b"first"})
    hf_hub_download(REPO, FILE)
    hub.commit({FILE: b"second", "M-UD-Q8_0.gguf": b"variant"})
    hf_hub_download(REPO, "M-UD-Q8_0.gguf")
    hub.is_down = True
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    assert resolve(NAME).read_bytes() == updated(NAME) == b"first"
    assert "an earlier download is used" in caplog.text
    with pytest.raises(ModelError, match="check the network"):
        resolve(f"{REPO}:F16")
