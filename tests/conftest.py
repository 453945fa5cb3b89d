import gc
import logging
import os
from functools import cache

# No test takes a GPU: `make gpu-check` does. Triton must know before anything imports it.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
# The tests run side by side, and threads that spin while they wait would slow them all.
os.environ.update(GOMP_SPINCOUNT="0", OPENBLAS_NUM_THREADS="1")

import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support import engines, processes, servers, tiny_models  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all of torch and transformers.


@pytest.fixture(params=["auto", pytest.param("float32", marks=pytest.mark.slow)])
def precision(request, monkeypatch):
    """Runs a test with each --dtype as the default of `engines.load`."""
    monkeypatch.setattr(engines, "DTYPE", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _default_log_levels():
    """A command that an earlier test ran in this process has turned the log up."""
    for package in ("prefixq", "prefixq_worker", "prefixq_engine"):
        logging.getLogger(package).setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """Keep away from the user's settings and data. Only Hugging Face's download cache is shared."""
    with pytest.MonkeyPatch.context() as patch:
        from huggingface_hub.constants import HF_HOME

        patch.setenv("HF_HOME", HF_HOME)
        for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        for name in [name for name in os.environ if name.startswith("PREFIXQ_")]:
            patch.delenv(name)
        patch.setenv("PREFIXQ_THREADS", "1")
        torch.set_num_threads(1)
        # Hundreds of processes are started, which should not each compile the project.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the file of a small model, by transformers' name for its type."""

    @cache
    def written(model_type):
        path = tmp_path_factory.mktemp("models") / "tiny.gguf"
        return tiny_models.write_gguf(path, *tiny_models.gguf_parts(tiny_models.hf_model(model_type)))

    return written


@pytest.fixture(scope="session")
def quantised(tmp_path_factory):
    """Likewise, in Q8_0."""

    @cache
    def written(model_type):
        model = tiny_models.hf_model(model_type, **tiny_models.EVERY_ARCHITECTURE.get(model_type, {}))
        return tiny_models.write_quantised(tmp_path_factory.mktemp("models") / "tiny.gguf", model)

    return written


@pytest.fixture(scope="session")
def llama(tiny):
    return tiny("llama")


@pytest.fixture(scope="session", params=tiny_models.STATE_KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def model(tiny, kind):
    """One for each kind of layer state."""
    return tiny(tiny_models.STATE_KINDS[kind])


@pytest.fixture(scope="session")
def server(llama, tmp_path_factory):
    with processes.serve(llama, tmp_path_factory.mktemp("server") / "data", "--default-max-tokens", "24") as running:
        yield running


@pytest.fixture(scope="session")
def postgres():
    with servers.Postgres() as running:
        yield running


@pytest.fixture(scope="session")
def redis():
    with servers.Redis() as running:
        yield running
