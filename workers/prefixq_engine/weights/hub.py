"""Download a model from Hugging Face into its usual cache. The hub client shows the progress."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

from prefixq_engine.errors import ModelError
from prefixq_engine.weights.hub_cache import Download, cached_commit, find_unrecorded, kept
from prefixq_engine.weights.hub_names import HubName, choose_files

log = logging.getLogger(__name__)

COMMIT = re.compile(r"[0-9a-f]{40}")


class _NotServedError(ModelError):
    """The hub did not give what was asked of it."""


class _UnreachableError(_NotServedError):
    """It did not even answer."""


def kept_or_downloaded(name: HubName) -> Download:
    """What the name has meant so far, without asking the hub. A new name is looked up, and then keeps its meaning.

    Raises ModelError if the model is neither here nor on the hub.
    """
    download = kept(name) or _first_download(name)
    _fetch(name, download)
    download.keep_as(name)
    return download


def newest(name: HubName) -> Download:
    """Downloads what the hub has now. If that cannot be reached, an earlier download serves, with a warning."""
    try:
        download = _look_up(name)
    except _UnreachableError as error:
        download = _earlier_download(name, error)
    _fetch(name, download)
    return download


def _first_download(name: HubName) -> Download:
    """Prefers the same files of a commit that is here already: jobs may have been submitted to those."""
    try:
        current = _look_up(name)
    except _NotServedError as error:
        return _earlier_download(name, error)
    cached = Download(name.repo, cached_commit(name) or current.commit, current.files)
    return cached if cached.is_whole else current


def _earlier_download(name: HubName, error: ModelError) -> Download:
    download = kept(name) or find_unrecorded(name)
    if download is None or not download.is_whole:
        raise error
    log.warning("Hugging Face did not serve %s, so an earlier download is used: %s", name.repo, download.path)
    return download


def _look_up(name: HubName) -> Download:
    hub = HfApi()
    with _explaining(name):
        # This fails at once without a network, whereas the listing is retried for half a minute.
        commit = hub.model_info(name.repo, revision=name.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha or ""
        if not COMMIT.fullmatch(commit):
            raise ValueError("the hub's answer names no commit")
        available = hub.list_repo_files(name.repo, revision=commit)
    return Download(name.repo, commit, choose_files(name, available))


def _fetch(name: HubName, download: Download) -> None:
    """Gets the files that are missing, all from one commit."""
    if download.is_whole:
        return
    for file in download.files:
        with _explaining(name):
            hf_hub_download(name.repo, file, revision=download.commit)
        if file == "config.json":  # It comes first, and may spare the shards.
            from prefixq_engine.weights.convert import check_convertible

            check_convertible(download.folder)


@contextmanager
def _explaining(name: HubName) -> Iterator[None]:
    """Turns the hub client's errors into ones with a cause and a fix."""
    repo = name.repo
    try:
        yield
    except GatedRepoError:
        raise _NotServedError(
            f"{repo} is gated; accept its terms on Hugging Face, and set HF_TOKEN to a token of that account"
        ) from None
    except RepositoryNotFoundError:
        raise _NotServedError(
            f"{repo} is not a local path, and Hugging Face has no such repository; "
            "check the name, and set HF_TOKEN for a private one"
        ) from None
    except RevisionNotFoundError:
        fix = "name a branch, a tag or a commit that it has" if name.revision else "run prefixq pull to update it"
        raise _NotServedError(f"{repo} has no revision {name.revision or 'with the pulled files'}; {fix}") from None
    except Exception as error:  # The client raises its own errors and those of its HTTP library.
        raise _other_failure(repo, error) from None


def _other_failure(repo: str, error: Exception) -> _NotServedError:
    answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if isinstance(answer, HfHubHTTPError) and answer.response.status_code in (401, 403):
        return _NotServedError(f"Hugging Face refuses access to {repo}; set HF_TOKEN to a valid token that may read it")
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return _UnreachableError(
        f"{repo} is not a local path, and downloading it failed ({reason}); "
        "check the network and the disk, and run the command again"
    )
