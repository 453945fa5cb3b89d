"""A model's name on Hugging Face, and which of a repository's files it means."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from prefixq_engine.errors import ModelError

SPELLING = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?"
    r"(?P<repo>\w[\w.-]*/[\w.-]+)"
    r"(?::(?P<quantisation>[\w./+-]+))?"
    r"(?:@(?P<revision>\w[\w./-]*))?"
)
PART = re.compile(r"(?P<stem>.*)-\d+-of-(?P<count>\d+)\.(gguf|safetensors)")
SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
BESIDE_SHARDS = re.compile(r"[^/]+\.(json|jinja)|\d+_Pooling/config\.json")
QUANTISATION = re.compile(
    r"(?<![a-z0-9])(?:[it]?q\d(?:_[a-z0-9]{1,3})*|b?fp?(?:16|32)|(?:mx|nv)fp4(?:_moe)?)(?![a-z0-9])", re.IGNORECASE
)
NEVER_A_MODEL = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash|dspark|imatrix)([-._][^/]*)?$", re.IGNORECASE)
"""Vision projectors, draft heads and importance matrices."""
RARELY_A_MODEL = re.compile(r"(^|[-._/])(mtp|eagle3|dflash|dspark|imatrix)($|[-._/])", re.IGNORECASE)
"""The same words in mid-name. Some repositories put one into the name of every whole model."""


@dataclass(frozen=True)
class HubName:
    repo: str
    quantisation: str | None = None
    """Or any other part of a GGUF file's name."""
    revision: str | None = None
    """A branch, a tag or a commit."""

    @classmethod
    def parse(cls, spelling: str) -> "HubName":
        """For a spelling that is no local path. Raises ModelError if it is no name on the hub either."""
        match = SPELLING.fullmatch(spelling)
        if match is None or match["repo"].endswith(".gguf") or ".." in spelling:
            raise ModelError(
                f"{spelling} does not exist; give a .gguf file, a model folder or owner/repo[:Q4_K_M][@REVISION]"
            )
        return cls(match["repo"], match["quantisation"], match["revision"])


@dataclass(frozen=True)
class _Copy:
    """One model in one file, or in all its parts."""

    stem: str
    files: list[str]

    @property
    def words(self) -> set[str]:
        """Of its name, whatever folder it is in."""
        return set(re.split(r"[-.]", self.stem.rpartition("/")[2].lower()))

    @property
    def label(self) -> str:
        """Its quantisation, which is the last that its name mentions, or else the whole name."""
        mentioned: list[str] = QUANTISATION.findall(self.stem)
        return mentioned[-1].upper() if mentioned else self.stem


def choose_files(name: HubName, available: Collection[str]) -> list[str]:
    """The files of the one model that is meant: a GGUF's parts, or config.json first and the safetensors last.

    Raises ModelError, which lists the choices, if that is unclear.
    """
    shards = _whole_copies([file for file in available if SHARD.fullmatch(file)])
    if name.quantisation is None and shards and "config.json" in available:
        others = [file for file in available if BESIDE_SHARDS.fullmatch(file) and file != "config.json"]
        return ["config.json", *sorted(others), *shards[0].files]

    copies = _whole_copies([file for file in available if file.endswith(".gguf")])
    wanted = (name.quantisation or "").removesuffix(".gguf").lower()
    for copy in copies:
        if wanted in (copy.stem.lower(), copy.files[0].lower().removesuffix(".gguf")):
            return copy.files

    models = [copy for copy in copies if not NEVER_A_MODEL.search(copy.stem)]
    models = [copy for copy in models if not RARELY_A_MODEL.search(copy.stem)] or models
    if not models:
        can_convert = name.quantisation and shards
        fix = f"leave out :{name.quantisation}" if can_convert else "choose a repository with GGUF or safetensors files"
        raise ModelError(f"{name.repo} has no GGUF file of a whole model; {fix}")
    matches = _matching(wanted, models) if wanted else models
    if matches:
        plainest = min(matches, key=lambda copy: (len(copy.words), len(copy.files), len(copy.stem)))
        if all(_is_variant(copy, plainest) for copy in matches):
            return plainest.files

    problem = f"has several {name.quantisation or 'GGUF'} files" if matches else f"has no {name.quantisation} file"
    choices = {copy.label for copy in matches or models}
    if matches and len(choices) == 1:  # Their quantisation does not tell them apart.
        choices = {copy.stem for copy in matches}
    raise ModelError(f"{name.repo} {problem}; write {name.repo}:NAME with one of {', '.join(sorted(choices))}")


def _whole_copies(files: list[str]) -> list[_Copy]:
    """Those in the fewest parts come first. One that lacks a part is left out."""
    grouped: dict[tuple[int, str], list[str]] = {}
    for file in sorted(files):
        part = PART.fullmatch(file)
        key = (int(part["count"]), part["stem"]) if part else (0, file.rpartition(".")[0])
        grouped.setdefault(key, []).append(file)
    return [_Copy(stem, parts) for (count, stem), parts in sorted(grouped.items()) if len(parts) >= count]


def _matching(wanted: str, models: list[_Copy]) -> list[_Copy]:
    """Those whose name ends with `wanted`, or else has it in the middle."""
    word = rf"(^|[-._/]){re.escape(wanted)}"
    if ending := [copy for copy in models if re.search(f"{word}$", copy.stem.lower())]:
        return ending
    if QUANTISATION.fullmatch(wanted):  # "M-F16-Q4_0" is no F16 file.
        return [copy for copy in models if copy.label.lower() == wanted]
    return [copy for copy in models if re.search(f"{word}[-./]", copy.stem.lower())]


def _is_variant(copy: _Copy, plainest: _Copy) -> bool:
    """As "M-UD-Q4_K_M" is of "M-Q4_K_M". "M-7B-Q4_K_M" and "M-14B-Q4_K_M" are two models."""
    if copy.words == plainest.words and len(copy.files) == len(plainest.files):
        return copy is plainest  # Only their folders tell them apart.
    return copy.words >= plainest.words and copy.label == plainest.label
