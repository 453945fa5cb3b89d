"""Containers cannot run here, so compose.yaml is validated, and its commands are started as plain processes."""

import json
import os
import subprocess
from contextlib import ExitStack

import httpx
import pytest

from tests.support.cluster import Process
from tests.support.processes import CHAT, PREFIXQ, line, prefixq
from tests.support.programs import program
from tests.support.servers import Redis, free_port

PASSWORDS = {f"{name}_PASSWORD": f"{name.lower()}-secret" for name in ("POSTGRES", "REDIS", "GRAFANA")}


def config(root, profiles=("cpu", "gpu"), **variables):
    flags = [f"--profile={profile}" for profile in profiles]
    command = [program("docker-compose"), "--env-file", os.devnull, *flags, "config", "--format", "json"]
    return subprocess.run(
        command, cwd=root, env={"PATH": os.environ["PATH"]} | variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def services(pytestconfig, llama):
    result = config(pytestconfig.rootpath, **PASSWORDS, MODEL=f"default={llama}")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def test_no_password_is_built_in(pytestconfig):
    for missing in PASSWORDS:
        assert missing in config(pytestconfig.rootpath, **PASSWORDS | {missing: ""}).stderr


@pytest.mark.parametrize(
    ("profiles", "variables", "worker"),
    [((), {}, "worker"), (["gpu"], {}, "worker-gpu"), ((), {"COMPOSE_PROFILES": "gpu"}, "worker-gpu")],
)
def test_one_kind_of_worker_starts_beside_all_the_rest(services, pytestconfig, profiles, variables, worker):
    started = json.loads(config(pytestconfig.rootpath, profiles, **PASSWORDS, **variables).stdout)["services"]
    assert set(started) == set(services) - {"worker", "worker-gpu"} | {worker}


def test_the_restore_recipe_waits_until_postgres_listens_on_tcp(services, pytestconfig):
    lines = (pytestconfig.rootpath / "docs/deploy.md").read_text().splitlines()
    (restore,) = [number for number, text in enumerate(lines) if "pg_restore" in text]
    assert lines[restore - 1] == "docker compose up -d --wait postgres"
    assert services["postgres"]["healthcheck"]["test"][1:4] == ["pg_isready", "-h", "127.0.0.1"]


def test_services_are_checked_unprivileged_and_on_localhost(services, pytestconfig):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["migrate"]
    assert all(
        service["image"].startswith("prefixq:") or service["user"] not in ("root", "0") for service in services.values()
    )
    assert "\nUSER prefixq\n" in (pytestconfig.rootpath / "Dockerfile").read_text()


@pytest.mark.slow
def test_its_commands_and_environment_make_a_working_service(services, postgres, tmp_path):
    with ExitStack() as stack:
        redis = stack.enter_context(Redis())
        redis.client.config_set("requirepass", PASSWORDS["REDIS_PASSWORD"])
        api_port, database = free_port(), postgres.new_database().partition("@")[2]

        def local(name):
            """Only what a container's network and file system would provide is replaced."""
            swaps = {"postgres:5432/prefixq": database, "redis:6379": f"127.0.0.1:{redis.port}", "0.0.0.0": "127.0.0.1"}
            swaps |= {"8000": api_port, "9100": free_port(), "/data": tmp_path}

            def swapped(text):
                return next(
                    (text.replace(old, str(new)) for old, new in swaps.items() if old in text and text != model), text
                )

            service, model = services[name], services["worker"]["command"][-1]
            environment = os.environ | {key: swapped(value) for key, value in service["environment"].items() if value}
            check = service.get("healthcheck", {}).get("test", [""])[-1]
            return list(map(swapped, service["command"])), environment, swapped(check)

        command, environment, _ = local("migrate")
        assert prefixq(*command, env=environment).returncode == 0
        key = prefixq("keys", "create", env=environment).stdout.strip()
        started = []
        for name in ("api", "dispatcher", "worker"):
            command, environment, check = local(name)
            started.append((Process([PREFIXQ, *command], environment, tmp_path / f"{name}.log"), check))
            stack.callback(started[-1][0].kill)
        for process, check in started:
            process.ready()
            exec(check)
        request = {"json": line("a")["body"], "headers": {"authorization": f"Bearer {key}"}, "timeout": 60}
        assert httpx.post(f"http://127.0.0.1:{api_port}{CHAT}", trust_env=False, **request).status_code == 200
        for process, _ in started:
            process.popen.terminate()
        assert [process.popen.wait(30) for process, _ in started] == [0, 0, 0]
