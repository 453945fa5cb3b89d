"""Each alert fires for its fault and for no other, by promtool."""

import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.programs import program

ROOT = Path(__file__).parents[2]
RULES = ROOT / "grafana/prometheus/alerts.yml"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"] if "alert" in rule}

# Three hours of a busy, healthy service, a sample a minute.
HEALTHY = {
    "database_up": "1x180",
    "broker_up": "1x180",
    'disk_full{disk="database"}': "0x180",
    'disk_full{disk="files"}': "0x180",
    "dispatcher_silence_seconds": "1x180",
    "dispatcher_backlog_seconds": "0x180",
    'workers{model="m"}': "2x180",
    'stranded_jobs{model="m"}': "0x180",
    'queue_jobs{model="m",state="queued"}': "5000x180",
    'queue_oldest_age_seconds{model="m"}': "0+60x180",
    'queue_deadline_seconds{model="m"}': "4000x180",
    'jobs_total{model="m",outcome="completed"}': "0+100x180",
    'jobs_total{model="m",outcome="failed"}': "0+1x180",
    'kernel_fallbacks{model="m"}': "0x180",
    'step_tokens_sum{model="m"}': "0+9000x180",
    'prefill_tokens_total{model="m"}': "0+6000x180",
    'cached_tokens_total{model="m",tier="memory"}': "0+60000x180",
    'recomputed_tokens_total{model="m",reason="evicted"}': "0+60x180",
    'checkpoint_reads_total{model="m",outcome="rejected"}': "0x180",
    'checkpoint_reads_total{model="m",outcome="skipped"}': "0+50x180",
    'checkpoint_writes_total{model="m",outcome="skipped"}': "0+50x180",
    'checkpoint_writes_total{model="m",outcome="ok"}': "0+2x180",
    'checkpoint_writes_total{model="m",outcome="full"}': "0+1x180",
}
IDLE = {name: "0x180" for name in HEALTHY if name.startswith(("jobs", "step", "prefill", "cached", "recomputed"))}
IDLE['queue_deadline_seconds{model="m"}'] = "80000x180"
NO_WORKER = IDLE | {'workers{model="m"}': "0x180", 'stranded_jobs{model="m"}': "5000x180"}
BACKLOG = {"dispatcher_backlog_seconds": "0+60x180"}
SILENCE = {"dispatcher_silence_seconds": "0+60x180"}
FAULTS = [
    (None, {}),
    (None, IDLE | {'queue_jobs{model="m",state="queued"}': "0x180", 'queue_oldest_age_seconds{model="m"}': "0x180"}),
    ("PrefixqDown", {"database_up": "0x180"}),
    # The first of each pair began five minutes ago. The second has lasted for hours, with all that follows from it.
    ("PrefixqDiskFull", {'disk_full{disk="database"}': "0x172 1x7"}),
    ("PrefixqDiskFull", NO_WORKER | BACKLOG | SILENCE | {'disk_full{disk="database"}': "1x180"}),
    ("PrefixqBrokerDown", {"broker_up": "1x172 0x7"}),
    ("PrefixqBrokerDown", IDLE | BACKLOG | {"broker_up": "0x180"}),
    ("PrefixqDiskFull", BACKLOG | {'disk_full{disk="files"}': " ".join("01" * 90)}),  # Results that never fit.
    (None, {'disk_full{disk="files"}': "0x174 1 0x4"}),  # One upload that did not fit.
    ("PrefixqNoDispatcher", SILENCE),
    ("PrefixqNoWorker", NO_WORKER),
    ("PrefixqNoWorker", {'stranded_jobs{model="m"}': "10x180"}),
    ("PrefixqDispatcherStuck", BACKLOG),
    ("PrefixqQueueStuck", IDLE),
    ("PrefixqJobsFailing", {'jobs_total{model="m",outcome="failed"}': "0+20x180"}),
    ("PrefixqDeadlineAtRisk", {'queue_deadline_seconds{model="m"}': "2000x180"}),
    ("PrefixqReuseCollapsed", {'recomputed_tokens_total{model="m",reason="evicted"}': "0+3000x180"}),
    ("PrefixqReuseCollapsed", {'cached_tokens_total{model="m",tier="memory"}': "0+60000x140 8400000x40"}),
    ("PrefixqKernelReplaced", {'kernel_fallbacks{model="m"}': "1x180"}),
    ("PrefixqCheckpointsRejected", {'checkpoint_reads_total{model="m",outcome="rejected"}': "0+1x180"}),
    ("PrefixqCheckpointsNotWritten", {'checkpoint_writes_total{model="m",outcome="ok"}': "0x180"}),
]


def promtool(*arguments):
    result = subprocess.run([program("promtool"), *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("alert", "changes"), FAULTS)
def test_a_fault_fires_its_alert_alone_with_two_api_replicas(alert, changes, tmp_path):
    series = [
        {"series": f'prefixq_{name.rstrip("}")}{"," if "{" in name else "{"}instance="{instance}"}}', "values": values}
        for name, values in (HEALTHY | changes).items()
        for instance in "ab"
    ]
    firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "178m"}
    firing["exp_samples"] = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_the_configuration_is_valid_and_each_alert_has_a_test_and_a_runbook_entry():
    promtool("check", "config", RULES.with_name("prometheus.yml"))
    assert {alert for alert, _ in FAULTS} == {None, *ALERTS}
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"
        assert f"\n## {name}\n" in (ROOT / "docs/runbook.md").read_text()
