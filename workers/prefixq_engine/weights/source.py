"""Turn any spelling of a model into the path of a local GGUF file."""

import re
from pathlib import Path

from prefixq_engine.errors import ModelError
from prefixq_engine.machine import cache_folder
from prefixq_engine.weights.fingerprint import fingerprint
from prefixq_engine.weights.gguf_file import SPLIT_NAME

HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<quantisation>[\w./-]+))?")
CONVERTER_VERSION = 2
"""Part of a converted file's name. Raise it when `convert` writes something else for the same input."""


def default_name(spelling: str) -> str:
    """What requests call a model that was given no name: its hub name, or its file's or folder's."""
    path = Path(spelling).expanduser()
    if not path.exists():
        return spelling
    split = SPLIT_NAME.fullmatch(path.name)
    return split["stem"] if split else path.absolute().name.removesuffix(".gguf")


def resolve(spelling: str) -> Path:
    """Accepts a .gguf path, a safetensors folder, `owner/repo` or `owner/repo:QUANTISATION`.

    Downloads and converts what is not cached yet. Raises ModelError if the spelling names no usable model.
    """
    path = Path(spelling).expanduser()
    if not path.exists():
        name = HUB_NAME.fullmatch(spelling)
        if name is None or name["repo"].endswith(".gguf"):
            raise ModelError(f"{spelling} does not exist; give a .gguf file, a model folder or owner/repo[:Q4_K_M]")
        # The hub client and the converter are imported when needed, so that the engine runs without their libraries.
        from prefixq_engine.weights.hub import download

        path = download(name["repo"], name["quantisation"])
    return _converted(path) if path.is_dir() else path


def _converted(folder: Path) -> Path:
    """The folder's GGUF in the cache, where it is named by the contents that it was made from."""
    if not any(folder.glob("*.safetensors")):
        found = sorted(folder.glob("*.gguf"))
        hint = f"give one of its files, such as {found[0]}" if found else "give a .gguf file or a model's folder"
        raise ModelError(f"{folder} holds no .safetensors files; {hint}")
    inputs = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".json", ".jinja"))
    inputs += sorted(folder.glob("*/config.json"))  # One of these has the pooling.
    digest = fingerprint(inputs, cache_folder())
    target = cache_folder() / "models" / f"{digest[:32]}-v{CONVERTER_VERSION}.gguf"
    if not target.exists():
        from prefixq_engine.weights.convert import convert

        convert(folder, target)
    return target
