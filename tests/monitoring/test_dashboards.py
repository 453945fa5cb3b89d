import json
import math
import re
import subprocess

import httpx
import pytest
import yaml

from grafana.build import SOURCE, dashboards
from tests.support.cluster import Cluster
from tests.support.processes import COMPLETIONS, line, serve, until
from tests.support.programs import program
from tests.support.servers import free_port
from tests.support.stores import text

PANELS = [panel for source in dashboards().values() for panel in json.loads(source)["panels"]]


def test_the_files_are_what_the_sdk_builds_and_every_panel_explains_itself(pytestconfig):
    assert {path: path.read_text() for path in dashboards()} == dashboards(), "run python -m grafana.build"
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS)
    provisioned = yaml.safe_load(
        (pytestconfig.rootpath / "grafana/provisioning/datasources/prometheus.yaml").read_text()
    )
    assert [source["uid"] for source in provisioned["datasources"]] == [SOURCE.uid]


@pytest.fixture(params=["serve", "two API replicas and a worker"])
def service(request, tiny, tmp_path):
    """A client, and the ports to scrape."""
    if request.param == "serve":
        with serve(tiny("cohere2"), tmp_path / "data") as server:
            yield server, [server.http.base_url.port]
        return
    with Cluster(tmp_path, *map(request.getfixturevalue, ("postgres", "redis")), lease_seconds=20) as cluster:
        worker, second = cluster.add_worker(tiny("cohere2")), free_port()
        cluster.spawn("replica", "api", "--port", second).ready()
        yield cluster.ready().client(), [cluster.port, second, worker.port]


@pytest.mark.slow
def test_a_real_prometheus_answers_every_panel_and_alert(service, tmp_path, pytestconfig):
    (client, ports), port = service, free_port()
    rules = pytestconfig.rootpath / "grafana/prometheus/alerts.yml"
    scrape = {"job_name": "prefixq", "static_configs": [{"targets": [f"127.0.0.1:{each}" for each in ports]}]}
    settings = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape], "rule_files": [str(rules)]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))
    command = [program("prometheus"), f"--web.listen-address=127.0.0.1:{port}", "--log.level=error"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=series"]
    process = subprocess.Popen(command, cwd=tmp_path)

    def values(query):
        for name, value in {"$model": "default", "$__rate_interval": "1m", "$__range": "1h"}.items():
            query = query.replace(name, value)
        try:
            response = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": query}, trust_env=False)
        except httpx.TransportError:
            return []
        assert response.status_code in (200, 503), response.text
        results = response.json()["data"]["result"] if response.is_success else []
        return [value for result in results if not math.isnan(value := float(result["value"][1]))]

    try:
        until(lambda: values("sum(up)") == [len(ports)], 30)
        lines = [line(str(n), [*text(0, 600), n]) for n in range(10)]
        usage = client.finish(client.submit(lines, COMPLETIONS)).usage
        client.submit([line(str(n), [n], max_tokens=30_000) for n in range(3)], COMPLETIONS)
        until(
            lambda: values("sum(rate(prefixq_job_run_seconds_count[1m])) * sum(rate(prefixq_jobs_total[1m])) > 0"), 30
        )
        until(lambda: values("prefixq_queue_deadline_seconds"), 30)
        queries = [(panel["title"], target["expr"]) for panel in PANELS for target in panel["targets"]]
        assert [title for title, query in queries if not values(query)] == []
        until(lambda: values(dict(reversed(queries))["Open jobs"]) == [3], 10)
        assert values(dict(reversed(queries))["Workers"]) == [1]
        assert values("sum(prefixq_prefill_tokens_total) + sum(prefixq_cached_tokens_total)") == [usage.input_tokens]

        # The alerts' own tests make their series up, so check that the service really has them.
        named = set(re.findall(r"(?<![:\w])prefixq_\w+", rules.read_text()))
        missing = [name for name in named if not values(name)]
        assert missing == (["prefixq_broker_up"] if len(ports) == 1 else [])  # `serve` has no broker.
    finally:
        process.terminate()
        process.wait()
