"""Download a model from Hugging Face into its usual cache. The hub client shows the progress."""

import re
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError

from prefixq_engine.errors import ModelError
from prefixq_engine.weights.gguf_file import SPLIT_NAME

SAFETENSORS_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors|[^/]+\.(json|jinja)|\d+_Pooling/config\.json")


def download(repo: str, quantisation: str | None) -> Path:
    """Returns a GGUF file (the first part, if it is split) or a safetensors folder.

    If the hub cannot be reached, an earlier download serves. Raises ModelError if there is none.
    """
    try:
        available = HfApi().list_repo_files(repo)
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        return _already_downloaded(repo, quantisation, error)
    wanted = choose_files(repo, quantisation, available)
    try:
        paths = [Path(hf_hub_download(repo, name)) for name in wanted]
    except Exception as error:
        raise ModelError(f"downloading {repo} failed ({_first_line(error)}); run the command again") from None
    return paths[0] if wanted[0].endswith(".gguf") else paths[-1].parent


def choose_files(repo: str, quantisation: str | None, available: list[str]) -> list[str]:
    """The files of the one model that is meant. Raises ModelError, which lists the choices, if that is unclear."""
    has_safetensors = any(re.fullmatch(r"model.*\.safetensors", name) for name in available)
    if quantisation is None and has_safetensors:
        # Those in subfolders come first, so that the last file's folder is the model's.
        return sorted(filter(SAFETENSORS_FILES.fullmatch, available), key=lambda name: ("/" not in name, name))
    models = _gguf_models(available)
    if not models:
        fix = f"leave out :{quantisation}" if quantisation else "choose a repository with GGUF or safetensors files"
        raise ModelError(f"{repo} has no GGUF file; {fix}")
    if quantisation is not None:
        ending = re.compile(rf"(^|[-./]){re.escape(quantisation.removesuffix('.gguf'))}$", re.IGNORECASE)
        matches = [stem for stem in models if ending.search(stem)]
        if matches:
            return models[min(matches, key=len)]  # "Q4_K_M" also ends "UD-Q4_K_M": the plainest name is the one meant.
    elif len(models) == 1:
        (files,) = models.values()
        return files
    choices = ", ".join(sorted({re.split(r"[-./]", stem)[-1] for stem in models}))
    problem = f"has no {quantisation} file" if quantisation else "has several GGUF files"
    raise ModelError(f"{repo} {problem}; write {repo}:NAME with one of {choices}")


def _gguf_models(available: list[str]) -> dict[str, list[str]]:
    """Each model's files in order, by their common stem. Vision projectors (`mmproj`) are left out."""
    models: dict[str, list[str]] = {}
    for name in sorted(available):
        if name.endswith(".gguf") and "mmproj" not in name.lower():
            split = SPLIT_NAME.fullmatch(name)
            stem = split["stem"] if split else name.removesuffix(".gguf")
            models.setdefault(stem, []).append(name)
    return models


def _already_downloaded(repo: str, quantisation: str | None, error: Exception) -> Path:
    try:
        folder = Path(snapshot_download(repo, local_files_only=True))
    except IncompleteSnapshotError as partial:  # We never download a whole repository.
        folder = Path(partial.snapshot_path)
    except Exception:
        raise ModelError(
            f"{repo} is not a local path, and Hugging Face did not serve it ({_first_line(error)}); "
            "check the name and the network, and set HF_TOKEN for a gated model"
        ) from None
    available = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    wanted = choose_files(repo, quantisation, available)
    return folder / wanted[0] if wanted[0].endswith(".gguf") else folder


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
