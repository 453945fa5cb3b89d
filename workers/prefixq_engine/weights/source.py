"""Turn any spelling of a model into the path of a local GGUF file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefixq_engine.errors import ModelError
from prefixq_engine.machine import cache_folder
from prefixq_engine.weights.fingerprint import fingerprint
from prefixq_engine.weights.gguf_file import SPLIT_NAME
from prefixq_engine.weights.hub_names import HubName

CONVERTER_VERSION = 3
"""Part of a converted file's name. Raise it when `convert` writes something else for the same input."""


def default_name(spelling: str) -> str:
    """What requests call a model that was given no name: its hub name, or its file's or folder's."""
    path = Path(spelling).expanduser()
    if not path.exists():
        return spelling
    split = SPLIT_NAME.fullmatch(path.name)
    return split["stem"] if split else path.absolute().name.removesuffix(".gguf")


def resolve(spelling: str) -> Path:
    """Accepts a .gguf path, a safetensors folder, or `owner/repo[:QUANTISATION][@REVISION]`.

    Downloads and converts what is not cached yet. A name on the hub then means the same files until `update`.
    Raises ModelError if the spelling names no usable model.
    """
    path = Path(spelling).expanduser()
    if not path.exists():
        # The hub client and the converter are imported when needed, so that the engine runs without their libraries.
        from prefixq_engine.weights.hub import kept_or_downloaded

        path = kept_or_downloaded(HubName.parse(spelling)).path
    return _as_gguf(path)


@contextmanager
def update(spelling: str) -> Iterator[Path]:
    """As `resolve`, but gives what the hub has now. So does `resolve`, once the block has ended without error."""
    path = Path(spelling).expanduser()
    if path.exists():
        yield _as_gguf(path)
        return
    from prefixq_engine.weights.hub import newest

    name = HubName.parse(spelling)
    download = newest(name)
    yield _as_gguf(download.path)
    download.keep_as(name)


def _as_gguf(path: Path) -> Path:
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
