"""Writes the dashboards with Grafana's foundation SDK: `python -m grafana.build`."""

import json
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

SOURCE = models.DataSourceRef(type_val="prometheus", uid="prefixq-prometheus")
MODEL = 'model=~"$model"'
Panel = stat.Panel | timeseries.Panel


def rate(name: str, by: str = "", over: str = "$__rate_interval") -> str:
    """Of a counter that each worker keeps for itself."""
    return f"sum by ({by}) (rate(prefixq_{name}{{{MODEL}}}[{over}]))"


def shared(name: str, by: str = "", *, rate_over: str = "", where: str = "") -> str:
    """Of a metric that every API replica reads from the database, and that must not be counted once for each."""
    series = f"prefixq_{name}{{{MODEL}{where}}}"
    return f"sum by ({by}) (max by (model, state, outcome) ({f'rate({series}[{rate_over}])' if rate_over else series}))"


def quantiles(name: str) -> dict[str, str]:
    return {f"p{n}": f"histogram_quantile(0.{n}, {rate(f'{name}_bucket', 'le')})" for n in (50, 95)}


def number(title: str, description: str, unit: str, query: str, bad: str = "", span: int = 4) -> Panel:
    """`bad` is "above zero" or "zero", where that is so."""
    colours = {"": ["text"], "above zero": ["green", "red"], "zero": ["red", "green"]}[bad]
    steps = [models.Threshold(value, colour) for value, colour in zip((None, 1e-9), colours, strict=False)]
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit(unit)
        .no_value("-")
        .span(span)
        .height(4)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .with_target(prometheus.Dataquery().expr(query).ref_id("A").instant())
    )


def graph(title: str, description: str, unit: str, queries: dict[str, str], *, stacked: bool = False) -> Panel:
    panel = (
        timeseries.Panel().title(title).description(description).datasource(SOURCE).unit(unit).min(0).span(12).height(8)
    )
    panel.legend(common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM))
    if stacked:
        panel.stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL)).fill_opacity(50)
    for letter, (legend, query) in zip("ABCDEFGH", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().expr(query).legend_format(legend).ref_id(letter))
    return panel


def overview() -> list[Panel]:
    cached, prefilled = (rate(f"{name}_tokens_total", over="$__range") for name in ("cached", "prefill"))
    finishing = shared("jobs_total", "model", rate_over="5m", where=', outcome=~"completed|failed"')
    return [
        number(
            "Cached",
            "The share of prompt tokens that were reused, over the time shown.",
            "percentunit",
            f"{cached} / ({cached} + {prefilled} > 0)",
        ),
        number("Jobs a second", "Completed or failed, over the last five minutes.", "short", f"sum({finishing})"),
        number("Open jobs", "Queued and running.", "short", shared("queue_jobs")),
        number(
            "Queue empty in",
            "Open jobs over the recent rate, for the model that takes longest. Blank while nothing finishes.",
            "dtdurations",
            f"max({shared('queue_jobs', 'model')} / ({finishing} > 0))",
        ),
        number("Workers", "Those with a current lease.", "short", shared("workers"), "zero"),
        number(
            "Alerts",
            "Firing now. docs/runbook.md says what to do about each.",
            "short",
            'count(ALERTS{alertstate="firing", alertname=~"Prefixq.*"}) or vector(0)',
            "above zero",
        ),
        graph(
            "Prefilled against cached",
            "Prompt tokens a second, counted when their job completes.",
            "short",
            {"prefilled": rate("prefill_tokens_total"), "cached in {{tier}}": rate("cached_tokens_total", "tier")},
            stacked=True,
        ),
        graph(
            "Speed",
            "Tokens a second: all that the model runs, as it runs them, and those of completed answers.",
            "short",
            {"run by the model": rate("step_tokens_sum"), "generated": rate("generated_tokens_total")},
        ),
        graph(
            "Queue", "Jobs that have not ended.", "short", {"{{state}}": shared("queue_jobs", "state")}, stacked=True
        ),
        graph(
            "Jobs by outcome",
            "Jobs that end, a second.",
            "short",
            {"{{outcome}}": shared("jobs_total", "outcome", rate_over="$__rate_interval")},
            stacked=True,
        ),
        graph(
            "Waiting",
            "From submission to the first step, and the age of the oldest open job.",
            "s",
            quantiles("job_wait_seconds") | {"oldest open": f"max(prefixq_queue_oldest_age_seconds{{{MODEL}}})"},
        ),
        graph("Running", "From a job's first step to its last token.", "s", quantiles("job_run_seconds")),
    ]


def caches_and_workers() -> list[Panel]:
    memory = {name: f"sum by (kind) (prefixq_cache_{name}_bytes{{{MODEL}}})" for name in ("used", "capacity")}
    return [
        graph(
            "Computed again, and why",
            "Tokens a second that earlier work had computed, and those that were computed in vain.",
            "short",
            {"{{reason}}": rate("recomputed_tokens_total", "reason"), "discarded": rate("discarded_tokens_total")},
            stacked=True,
        ),
        graph(
            "Cache memory",
            "By kind of state. A full cache is normal: what is not running can be evicted.",
            "bytes",
            {f"{{{{kind}}}}, {name}": query for name, query in memory.items()},
        ),
        graph(
            "Checkpoints",
            "Reads and writes a second, by outcome. Rejected ones were damaged or gone. Skipped ones would not pay.",
            "ops",
            {f"{way}, {{{{outcome}}}}": rate(f"checkpoint_{way}s_total", "outcome") for way in ("read", "write")},
        ),
        graph(
            "Checkpoint traffic",
            "To and from the store.",
            "Bps",
            {"{{direction}}": rate("checkpoint_bytes_total", "direction")},
        ),
        graph(
            "Time in the store",
            "The share of the time in which a checkpoint is being read or written, summed over the workers.",
            "percentunit",
            {"{{direction}}": rate("checkpoint_seconds_total", "direction")},
        ),
        graph(
            "Running sequences",
            "Jobs that share each step, by worker.",
            "short",
            {"{{instance}}": f"prefixq_running_sequences{{{MODEL}}}"},
        ),
        graph(
            "Tokens per step",
            "The mean, by worker. Small steps use a device badly.",
            "short",
            {"{{instance}}": f"{rate('step_tokens_sum', 'instance')} / {rate('step_tokens_count', 'instance')}"},
        ),
        graph(
            "Workers",
            "Those that are live, and those that crashed or fell silent in the last ten minutes.",
            "short",
            {
                "live, {{model}}": shared("workers", "model"),
                "lost": f"600 * {shared('lost_leases_total', rate_over='10m')}",
            },
        ),
        graph(
            "HTTP requests",
            "A second, by status, for all models.",
            "reqps",
            {"{{status}}": "sum by (status) (rate(prefixq_http_requests_total[$__rate_interval]))"},
            stacked=True,
        ),
        graph(
            "Dispatcher",
            "The time since its last sweep, which should be about a second.",
            "s",
            {"silence": "min(prefixq_dispatcher_silence_seconds)"},
        ),
    ]


def render(uid: str, title: str, panels: list[Panel]) -> str:
    model = (
        dashboard.QueryVariable("model").label("Model").datasource(SOURCE).query("label_values(prefixq_workers, model)")
    )
    model.multi(True).include_all(True).all_value(".*").refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    siblings = dashboard.DashboardLink("prefixq").type(models.DashboardLinkType.DASHBOARDS).tags(["prefixq"])
    board = (
        dashboard.Dashboard(title).uid(uid).tags(["prefixq"]).refresh("30s").time("now-1h", "now").with_variable(model)
    )
    board.link(siblings.include_vars(True).keep_time(True)).tooltip(models.DashboardCursorSync.CROSSHAIR)
    for index, panel in enumerate(panels, 1):
        board.with_panel(panel.id(index))
    return json.dumps(board.build(), cls=JSONEncoder, sort_keys=True, indent=1) + "\n"


def dashboards() -> dict[Path, str]:
    folder = Path(__file__).parent / "dashboards"
    return {
        folder / "overview.json": render("prefixq-overview", "prefixq", overview()),
        folder / "caches.json": render("prefixq-caches", "prefixq: caches and workers", caches_and_workers()),
    }


if __name__ == "__main__":
    for path, text in dashboards().items():
        path.write_text(text)
