import subprocess
import sys

import pytest

SCRIPT = """
import sys
for name in "prefixq prefixq_worker sqlalchemy pydantic fastapi huggingface_hub safetensors transformers".split():
    sys.modules[name] = None
from prefixq_engine.engine import Engine
from prefixq_engine.request import Request
from prefixq_engine.settings import EngineSettings
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_engine.weights.source import resolve

engine = Engine(read_gguf(resolve(sys.argv[1])), EngineSettings())
engine.submit([Request(0, engine.tokenizer.encode("Hello"), 1)])
print(len(engine.step()[0].tokens))
"""


@pytest.mark.slow
def test_the_engine_runs_without_the_services_libraries(llama):
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, llama], text=True) == "1\n"
