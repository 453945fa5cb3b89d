"""Measure how far the default precision is from float32, beside llama.cpp, and how often reuse changes an answer."""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.workloads import batch
from prefixq_engine.backends.selection import choose_backend
from prefixq_engine.backends.step import Step
from prefixq_engine.engine import Engine
from prefixq_engine.models.loading import load_model
from prefixq_engine.request import Request
from prefixq_engine.scheduling.dry_run import DryRun
from prefixq_engine.settings import EngineSettings
from prefixq_engine.state.pools import ModelState
from prefixq_engine.text.chat.template import ChatTemplate
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens, as_tokens
from prefixq_engine.weights.gguf_file import GGUFFile, read_gguf
from prefixq_worker.bench import verify

CHUNK = 512
POSITIONS = range(CHUNK // 2, CHUNK - 1)
"""Those of each chunk that llama-perplexity saves."""
NATS = 14
"""llama-perplexity clips what is 16 nats below the likeliest token, so only tokens well above that are compared."""


def llama_logits(binary: Path, model: Path, text: Path, chunks: int, threads: int) -> tuple[list[Tokens], list[Tensor]]:
    """Each chunk's tokens, and its logits. Steps of 16 / 65,535 nats add about 1e-9 to a divergence."""
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "logits")
        command = [str(binary), "-m", str(model), "-f", str(text), "-c", str(CHUNK), "--chunks", str(chunks)]
        command += ["-t", str(threads), "--kl-divergence-base", str(saved)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        content = saved.read_bytes() if saved.exists() else b""
    if done.returncode or not content.startswith(b"_logits_") or len(content) < 20:
        raise SystemExit(f"{binary} saved no logits:\n{done.stderr[-2000:]}")
    _, vocabulary, chunks = np.frombuffer(content, np.int32, 3, 8).tolist()
    tokens = np.frombuffer(content, np.int32, chunks * CHUNK, 20).reshape(chunks, CHUNK)
    row = np.dtype([("scale", np.float32), ("least", np.float32), ("steps", np.uint16, (vocabulary + vocabulary % 2,))])
    rows = np.frombuffer(content, row, offset=20 + tokens.nbytes).reshape(chunks, len(POSITIONS))
    logits = [torch.from_numpy(each["steps"][:, :vocabulary] * each["scale"][:, None]) for each in rows]
    return [as_tokens(each.tolist()) for each in tokens], logits


@torch.inference_mode()
def prefixq_logits(file: GGUFFile, settings: EngineSettings, chunks: list[Tokens]) -> tuple[str, list[Tensor]]:
    """The backend's name, and each chunk's logits."""
    backend = choose_backend(file, settings)
    model = load_model(file, backend)
    logits = []
    for tokens in chunks:
        run = DryRun(model.needs, [tokens.tolist()], step_tokens=CHUNK, scored=True)
        state = ModelState(model.state_kinds, run.sizes, backend.memory)
        hidden = torch.cat([model.hidden(Step(backend, state, layout)) for layout in run])
        logits.append(model.logits(hidden[POSITIONS.start : POSITIONS.stop]).float().cpu().clone())
    return backend.name, logits


def divergence(reference: Tensor, other: Tensor, nats: float) -> Tensor:
    """KL(reference ‖ other) of each row, given that the token is within `nats` of the reference's likeliest."""
    dropped = reference < reference.amax(1, keepdim=True) - nats
    p, q = (logits.double().masked_fill(dropped, -torch.inf).log_softmax(1) for logits in (reference, other))
    return (p.exp() * (p - q)).masked_fill(dropped, 0).sum(1)


def divergence_table(file: GGUFFile, arguments: argparse.Namespace) -> Iterator[str]:
    tokenizer, settings = Tokenizer(file.metadata), EngineSettings(threads=arguments.threads)
    tokens = tokenizer.encode(arguments.text.read_text())
    chunks = [tokens[start : start + CHUNK] for start in range(0, len(tokens) - CHUNK + 1, CHUNK)][: arguments.chunks]
    if len(chunks) < min(2, arguments.chunks):
        raise SystemExit(f"{arguments.text} has only {len(tokens)} tokens")
    others = {}
    if binary := arguments.llama_perplexity:
        chunks, others["llama.cpp"] = llama_logits(
            binary, arguments.model, arguments.text, len(chunks), arguments.threads
        )
    bos = tokenizer.encode("")  # llama-perplexity puts it in the place of each chunk's first token.
    chunks = [np.concatenate([bos, chunk[len(bos) :]]) for chunk in chunks]
    _, reference = prefixq_logits(file, replace(settings, dtype="float32"), chunks)
    backend, ours = prefixq_logits(file, settings, chunks)

    yield f"From float32, at {len(chunks) * len(POSITIONS):,} positions, over tokens within {NATS} nats of the top\n"
    yield "| | mean KL ± standard error | 99th percentile | same likeliest token |\n| --- | --- | --- | --- |"
    means = []
    for name, logits in {f"prefixq ({backend})": ours, **others}.items():
        pairs = list(zip(reference, logits, strict=True))
        kl = torch.cat([divergence(p, q, NATS) for p, q in pairs])
        same = torch.cat([p.argmax(1) == q.argmax(1) for p, q in pairs]).float().mean()
        means.append(float(kl.mean()))
        yield f"| {name} | {means[-1]:.3e} ± {kl.std() / len(kl) ** 0.5:.1e} | {kl.quantile(0.99):.2e} | {same:.1%} |"
    whole = torch.cat([divergence(p, q, torch.inf) for p, q in zip(reference, ours, strict=True)])
    yield f"\nprefixq's mean over the whole vocabulary: {whole.mean():.3e}"
    if others:
        yield f"prefixq's mean is {means[0] / means[1]:.3g} x llama.cpp's"


def agreement(file: GGUFFile, scale: float, threads: int) -> Iterator[str]:
    engine = Engine(file, EngineSettings(threads=threads))
    template = ChatTemplate(file.metadata.get("tokenizer.chat_template"), engine.tokenizer.marker_texts)
    lines: list[dict[str, Any]] = batch("docqa", scale=scale)
    requests = []
    for key, body in enumerate(line["body"] for line in lines):
        prompt = template.render(body["messages"], datetime.now(UTC), {})
        requests.append(Request(key, engine.tokenizer.encode(prompt), body["max_tokens"], ignore_eos=True))

    found = verify(engine, requests, "precision", None)
    restored = found.runs["restored"].restored_tokens
    yield f"\nGreedy answers to docqa at scale {scale}, with {restored:,} tokens restored"
    yield f"{found.identical} of {found.answers} are identical cold, shared and restored"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a .gguf file")
    parser.add_argument("--text", type=Path, required=True, help=f"real text, of {2 * CHUNK} tokens or more")
    parser.add_argument("--llama-perplexity", type=Path, help="a natively built binary")
    parser.add_argument("--chunks", type=int, default=8, help=f"of {CHUNK} tokens; 0 leaves the divergence out")
    parser.add_argument("--scale", type=float, default=0.5, help="of docqa; 0 leaves the answers out")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    file = read_gguf(arguments.model)
    if arguments.chunks > 0:
        print(*divergence_table(file, arguments), sep="\n", flush=True)
    if batch("docqa", scale=arguments.scale):
        print(*agreement(file, arguments.scale, arguments.threads), sep="\n")


if __name__ == "__main__":
    main()
