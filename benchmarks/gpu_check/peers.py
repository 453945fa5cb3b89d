"""The same work on an OpenAI-compatible server, and a sample of it on transformers."""

import json
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.error import HTTPError

import torch

from benchmarks.gpu_check.prompts import bodies
from benchmarks.gpu_check.report import Failed, Report, row, table
from benchmarks.gpu_check.runs import synchronize
from benchmarks.gpu_check.shapes import DELTA_SIZE, Sizes
from benchmarks.gpu_check.speed import Timings
from benchmarks.workloads import WORKLOADS

AT_ONCE = 256
MODEL_TYPES = {"qwen3": "qwen3", "qwen35": "qwen3_5_text"}


def compare_server(url: str, model: str, scale: float, ours: dict[str, Timings], report: Report) -> None:
    table(
        f"{model} at {url}, with up to {AT_ONCE} requests at once. A ratio is its seconds over ours, and means "
        "something only for the shape that it serves. Its seconds include HTTP and tokenising.",
        *("workload", "seconds", "prompt tokens", "cached", "generated", *(f"ratio to {name}" for name in ours)),
    )
    address = f"{url.rstrip('/').removesuffix('/v1')}/v1/chat/completions"
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('PEER_API_KEY', 'none')}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A proxy would be timed too.

    def usage(body: Any) -> Any:
        request = urllib.request.Request(address, json.dumps(body).encode(), headers)
        try:
            with opener.open(request, timeout=report.time_left()) as response:
                return json.load(response)["usage"]
        except OSError as error:
            report.time_left()
            detail = error.read(300).decode(errors="replace") if isinstance(error, HTTPError) else ""
            raise Failed(f"{address}: {error} {detail}") from None

    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(usage, bodies("unique", min(scale, 1), seed=1, model=model)))
        for workload in WORKLOADS:
            with report.attempt(f"peer {workload}"):
                batch, start = bodies(workload, scale, model=model), time.perf_counter()
                usages = list(threads.map(usage, batch))
                seconds = time.perf_counter() - start
                prompt, generated = (
                    sum(each[f"{kind}_tokens"] for each in usages) for kind in ("prompt", "completion")
                )
                cached = [(each.get("prompt_tokens_details") or {}).get("cached_tokens") for each in usages]
                known = sum(filter(None, cached)) if set(cached) != {None} else "not reported"
                own = [timings.workloads.get(workload) for timings in ours.values()]
                row(
                    workload,
                    f"{seconds:.2f}",
                    prompt,
                    known,
                    generated,
                    *(f"{seconds / s:.2f}" if s else "" for s in own),
                )


def compare_transformers(name: str, sizes: Sizes, ours: Timings, device: torch.device) -> None:
    """The architecture must be among MODEL_TYPES."""
    longest, answer = max(len(request.prompt) for request in ours.sample), ours.sample[0].max_tokens
    padded = [[0] * (longest - len(request.prompt)) + request.prompt.tolist() for request in ours.sample]
    lengths = torch.tensor([len(request.prompt) for request in ours.sample])
    mask = (torch.arange(longest) >= longest - lengths[:, None]).long().to(device)
    try:
        model, tokens = _random_model(sizes, device), torch.tensor(padded, device=device)
        for count in (2, answer):  # The first is a warm-up.
            synchronize(device)
            start = time.perf_counter()
            model.generate(tokens, attention_mask=mask, max_new_tokens=count, min_new_tokens=count, pad_token_id=0)
            synchronize(device)
            seconds = time.perf_counter() - start
    except Exception as error:  # It is absent, too old or broken, none of which is the engine's fault.
        print(f"\nNo comparison of {name} with transformers: {(str(error) or repr(error)).splitlines()[0][:200]}")
        return
    table(
        f"{name} against `generate` of transformers in bfloat16, on {len(padded)} requests of `unique` as one padded "
        f"batch: {int(lengths.sum()):,} prompt tokens, and {answer} for each answer.",
        *("our seconds", "its seconds", "ratio"),
    )
    row(f"{ours.sample_seconds:.2f}", f"{seconds:.2f}", f"{seconds / ours.sample_seconds:.2f}")


def _random_model(sizes: Sizes, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    delta_net = {
        "linear_num_key_heads": sizes.key_heads,
        "linear_num_value_heads": 2 * sizes.key_heads,
        "linear_key_head_dim": DELTA_SIZE,
        "linear_value_head_dim": DELTA_SIZE,
        "layer_types": [
            "linear_attention" if (n + 1) % sizes.period else "full_attention" for n in range(sizes.layers)
        ],
    }
    config = AutoConfig.for_model(
        MODEL_TYPES[sizes.architecture],
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.width,
        intermediate_size=sizes.inner,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_size,
        tie_word_embeddings=sizes.tied,
        **(delta_net if sizes.hybrid else {}),
    )
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
