"""The downloads in Hugging Face's cache, and the record of which one each name means.

Other programs share that cache and move its branches, so the record is prefixq's own. It lies beside the files.
"""

import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

from prefixq_engine.errors import ModelError
from prefixq_engine.weights.hub_names import HubName, choose_files

log = logging.getLogger(__name__)

TOKENIZER_FILES = frozenset({"tokenizer.json", "tokenizer_config.json"})
"""Safetensors without these are taken for a download that was interrupted."""


@dataclass(frozen=True)
class Download:
    """The files of one model, as of one commit."""

    repo: str
    commit: str
    files: list[str]

    @property
    def folder(self) -> Path:
        return _repo_folder(self.repo) / "snapshots" / self.commit

    @property
    def path(self) -> Path:
        """A GGUF file (the first part, if it is split) or a safetensors folder."""
        return self.folder / self.files[0] if self.files[0].endswith(".gguf") else self.folder

    @property
    def is_whole(self) -> bool:
        return all((self.folder / file).exists() for file in self.files)

    def keep_as(self, name: HubName) -> None:
        """Makes `kept` give this. Only warns if the cache cannot be written."""
        if kept(name) == self:
            return
        try:
            # Pruning the cache spares the commits that a ref names.
            _write(_repo_folder(self.repo) / "refs" / "prefixq" / _key(name), self.commit)
            _write(_record_path(name), json.dumps({"commit": self.commit, "files": self.files}))
        except OSError as error:
            log.warning("cannot record the commit of %s, so a restart may take a newer one: %s", self.repo, error)


def kept(name: HubName) -> Download | None:
    """What the name has meant so far. Its files may have been deleted since."""
    try:
        record = json.loads(_record_path(name).read_text())
        return Download(name.repo, record["commit"], record["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def cached_commit(name: HubName) -> str | None:
    """The commit that the name's revision had when any program last asked the hub."""
    revision = name.revision or "main"
    if (_repo_folder(name.repo) / "snapshots" / revision).is_dir():
        return revision
    with suppress(OSError):
        return (_repo_folder(name.repo) / "refs" / revision).read_text().strip()
    return None


def find_unrecorded(name: HubName) -> Download | None:
    """The model among the files that are here, without the hub. Without a revision, older commits serve too."""
    snapshots = _repo_folder(name.repo) / "snapshots"
    commit = cached_commit(name)
    folders = [snapshots / commit] if commit else []
    if name.revision is None:
        of_other_revisions = _commits_of_named_revisions(name.repo)
        older = [folder for folder in snapshots.glob("*") if folder.name not in of_other_revisions]
        folders += sorted(older, key=lambda folder: folder.stat().st_mtime, reverse=True)
    found = []
    for folder in folders:
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        with suppress(ModelError):
            chosen = choose_files(name, files)
            if chosen[0].endswith(".gguf") or TOKENIZER_FILES.issubset(chosen):
                found.append(Download(name.repo, folder.name, chosen))
    with suppress(ModelError):  # One commit may have only a variant of the file that another has.
        best = choose_files(name, {file for download in found for file in download.files})
        return next((download for download in found if download.files[-1] == best[-1]), None)
    return None


def _commits_of_named_revisions(repo: str) -> set[str]:
    """Those that were downloaded for a name with @REVISION, and so may never have been on the main branch."""
    refs = (_repo_folder(repo) / "refs" / "prefixq").glob("*")
    return {ref.read_text() for ref in refs if not ref.name.endswith(("@main", ".partial"))}


def _repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repo.replace('/', '--')}"


def _key(name: HubName) -> str:
    return quote(f"{(name.quantisation or '').lower()}@{name.revision or 'main'}", safe="@")


def _record_path(name: HubName) -> Path:
    return _repo_folder(name.repo) / "prefixq" / f"{_key(name)}.json"


def _write(path: Path, text: str) -> None:
    """Whole or not at all, since workers may start side by side."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_text(text)
    partial.replace(path)
