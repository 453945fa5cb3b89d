"""The product's public interface as plain data, so that it can be compared with a release's.

Each part maps a name to a list of facts about it. A later version may add names and facts, and must drop none.
"""

import ast
import dataclasses
import inspect
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import COMPLETIONS, line, until

MODULE_COMMANDS = (
    "prefixq",
    "benchmarks.checkpoints",
    "benchmarks.compare",
    "benchmarks.gpu_check",
    "benchmarks.precision",
    "benchmarks.random_model",
    "benchmarks.scale",
    "grafana.build",
)
PYTHON_NAMES = (
    "prefixq.cli.main:main",
    "prefixq.client:Client",
    "prefixq.client:ClientError",
    "prefixq_engine.engine:Engine",
    "prefixq_engine.errors:ModelError",
    "prefixq_engine.errors:PromptError",
    "prefixq_engine.planning.scheduler:StepLimits",
    "prefixq_engine.request:Completion",
    "prefixq_engine.request:Failure",
    "prefixq_engine.request:Request",
    "prefixq_engine.request:Sampling",
    "prefixq_engine.settings:EngineSettings",
    "prefixq_engine.tokens:as_tokens",
    "prefixq_engine.weights.gguf_file:read_gguf",
    "prefixq_engine.weights.source:resolve",
)
STORED_OPTIONS = ("prefixq.protocol.requests:Options", "prefixq.protocol.requests:Calling")


def routes(server):
    """Each route's method and path, with its parameters."""
    paths = server.http.get("/openapi.json").json()["paths"]
    return {
        f"{method.upper()} {path}": [f"{each['in']} {each['name']}" for each in route.get("parameters", [])]
        for path, methods in paths.items()
        for method, route in methods.items()
    }


def metrics(server):
    """Each metric's type and label names. Some have samples only while a batch is open, so this opens one."""
    batch = server.submit([line("quick", [5, 6]), line("endless", [5, 7], max_tokens=30_000)], COMPLETIONS)
    try:
        until(lambda: server.batch(batch).request_counts.completed)
        exposition = server.http.get("/metrics").text
    finally:
        server.openai.batches.cancel(batch.id)
        server.finish(batch)
    found = {}
    for family in text_string_to_metric_families(exposition):
        labels = {label for sample in family.samples for label in sample.labels}
        found[family.name] = [f"type {family.type}", *(f"label {label}" for label in sorted(labels))]
    return found


def commands():
    """Each command's arguments, flags and variables."""
    from prefixq.cli.main import app

    root = typer.main.get_command(app)
    found = {"prefixq": _command_facts(root)}
    for name, command in root.commands.items():
        found[f"prefixq {name}"] = _command_facts(command)
    return found


def celery_tasks():
    """The task names that the worker package spells out. The service's tests show that tasks are delivered."""
    package = Path(find_spec("prefixq_worker").origin).parent
    strings = {string for path in package.rglob("*.py") for string in _strings(_syntax(path))}
    return {name: [] for name in sorted(strings) if re.fullmatch(r"prefixq\.[a-z_]+", name)}


def module_commands():
    """The flags of each documented `python -m` command. They are read from the source, so nothing runs."""
    found = {}
    for name in MODULE_COMMANDS:
        module = find_spec(name)
        if module and module.submodule_search_locations:
            module = find_spec(f"{name}.__main__")
        if module is None:
            continue
        syntax = _syntax(Path(module.origin))
        if module.name.endswith("__main__") or "__main__" in _strings(syntax):
            found[f"python -m {name}"] = _argparse_flags(syntax)
    return found


def stored_options():
    """The field names in the JSON that a queued job keeps."""
    return {name.partition(":")[2]: list(pkgutil.resolve_name(name).model_fields) for name in STORED_OPTIONS}


def python_names():
    """The parameters of each public function, constructor and method, and each class's properties and fields."""
    found = {}
    for name in PYTHON_NAMES:
        value = pkgutil.resolve_name(name)
        if not inspect.isclass(value):
            found[name] = parameter_facts(value)
            continue
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        found[name] = [f"field {field.name}" for field in fields]
        for member_name, member in inspect.getmembers(value):
            if member_name.startswith("_") and member_name not in ("__init__", "__len__"):
                continue
            if inspect.isfunction(member):
                found[f"{name}.{member_name}"] = parameter_facts(member)
            elif isinstance(member, property):
                found[name].append(f"property {member_name}")
    return found


PARTS_OF_A_SERVER = (routes, metrics)
PARTS_OF_THE_SOURCE = (commands, celery_tasks, module_commands, stored_options, python_names)


def lost(released, current):
    """Returns a line for each released name or fact that `current` lacks."""
    losses = [name for name in released if name not in current]
    for name in released.keys() & current.keys():
        losses += [f"{name}: {fact}" for fact in released[name] if fact not in current[name]]
    return sorted(losses)


def _command_facts(command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    facts = [f"argument {position}" for position in range(1, len(arguments) + 1)]
    for option in options:
        facts += option.opts
        if option.envvar:
            facts.append(f"{option.opts[0]} reads {option.envvar}")
    return facts


def parameter_facts(function):
    """A new parameter without a default breaks callers too, so each number of arguments that it takes is a fact."""
    facts = []
    required = 0
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            facts.append(f"parameter {position} is {parameter.name}")
        else:
            facts.append(f"{parameter.kind.description} parameter {parameter.name}")
        if parameter.default is parameter.empty:
            required += 1
    return facts + [f"takes {count} arguments" for count in range(required, len(facts) + 1)]


def _argparse_flags(syntax):
    flags = []
    for node in ast.walk(syntax):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "add_argument":
            flags += [argument.value for argument in node.args if isinstance(argument, ast.Constant)]
    return sorted(flags)


def _syntax(path):
    return ast.parse(path.read_text())


def _strings(syntax):
    return {node.value for node in ast.walk(syntax) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
