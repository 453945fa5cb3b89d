"""lm-evaluation-harness against a real server. It runs only where LM_EVAL_PYTHON names a Python with lm_eval[api]."""

import json
import os
import random
import subprocess

import pytest
import transformers

from benchmarks.workloads import WHAT, prose
from tests.support.engines import trie_size
from tests.support.processes import jsonl, parse_jsonl, serve
from tests.support.tiny_models import hf_logprobs, hf_model, hf_tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("LM_EVAL_PYTHON" not in os.environ, reason="LM_EVAL_PYTHON names no Python with lm_eval"),
]


def write_task(folder):
    """Five fixed examples, then each of 40 questions with its four options."""
    rng = random.Random(0)
    for split, count in (("train", 5), ("test", 40)):
        rows = [
            {"text": prose(rng, 2), "options": rng.sample(WHAT, 4), "label": rng.randrange(4)} for _ in range(count)
        ]
        (folder / f"{split}.jsonl").write_bytes(jsonl(rows))
    task = {
        "task": "items",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": 5,
        "output_type": "multiple_choice",
        "doc_to_text": "{{text}}\nItem:",
        "doc_to_choice": "options",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "items.yaml").write_text(json.dumps(task))


def test_a_five_shot_task_gets_the_scores_of_transformers_for_little_more_than_the_optimum(llama, tmp_path):
    write_task(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=hf_tokenizer(), eos_token="<|im_end|>")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    with serve(llama, tmp_path / "data", "--dtype", "float32") as server:
        model = f"model=default,base_url={server.openai.base_url}completions,tokenizer={tmp_path / 'tokenizer'}"
        command = [os.environ["LM_EVAL_PYTHON"], "-m", "lm_eval", "--model", "local-completions", "--tasks", "items"]
        command += ["--batch_size", "16", "--model_args", model]
        command += ["--include_path", tmp_path, "--log_samples", "--output_path", tmp_path / "out"]
        environment = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        computed = server.counter("prefixq_prefill_tokens_total") + server.counter("prefixq_discarded_tokens_total")

    (samples,) = (tmp_path / "out").glob("*/samples_*.jsonl")
    reference = hf_model("llama")
    prompts = []
    for sample in parse_jsonl(samples.read_text()):
        for texts, (logprob, _) in zip(sample["arguments"].values(), sample["filtered_resps"], strict=True):
            context = tokenizer.encode(texts["arg_0"])
            prompts.append(tokenizer.encode(texts["arg_0"] + texts["arg_1"]))
            expected, _ = hf_logprobs(reference, context, prompts[-1][len(context) :])
            assert float(logprob) == pytest.approx(sum(expected), abs=2e-3)
    assert len(prompts) == 160
    assert computed <= 1.1 * trie_size(prompts)
