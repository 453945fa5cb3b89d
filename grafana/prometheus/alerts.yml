# Every API replica reports the same queue, so its metrics are taken by `max`. Those of workers are summed.
groups:
  - name: prefixq
    rules:
      - alert: PrefixqDown
        expr: absent(prefixq_database_up == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No API answers, or none reaches the database.
          runbook: docs/runbook.md#prefixqdown

      # A write that is too large for what is left shows only for a moment at each attempt.
      - alert: PrefixqDiskFull
        expr: max by (disk) (max_over_time(prefixq_disk_full[2m])) == 1
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: The disk of the {{ $labels.disk }} is full.
          runbook: docs/runbook.md#prefixqdiskfull

      - alert: PrefixqBrokerDown
        expr: min(prefixq_broker_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The broker, Redis, takes no messages. Jobs are kept, and wait.
          runbook: docs/runbook.md#prefixqbrokerdown

      # The next four alerts stay silent while one of those above is their cause.
      - alert: PrefixqNoDispatcher
        expr: min(prefixq_dispatcher_silence_seconds) > 60 unless on () prefixq_disk_full{disk="database"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No dispatcher is sweeping, so nothing new is queued.
          runbook: docs/runbook.md#prefixqnodispatcher

      - alert: PrefixqDispatcherStuck
        expr: >
          min(prefixq_dispatcher_backlog_seconds) > 3600
          and min(prefixq_dispatcher_silence_seconds) <= 60
          unless on () max_over_time(prefixq_disk_full{disk!="uploads"}[2m]) == 1
          unless on () prefixq_broker_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A dispatcher runs, but something has waited an hour to be tokenised or finalized.
          runbook: docs/runbook.md#prefixqdispatcherstuck

      - alert: PrefixqNoWorker
        expr: max by (model) (prefixq_stranded_jobs) > 0 unless on () prefixq_disk_full{disk="database"} == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Jobs wait for a version of {{ $labels.model }} that has no worker.
          runbook: docs/runbook.md#prefixqnoworker

      - alert: PrefixqQueueStuck
        expr: >
          max by (model) (prefixq_queue_oldest_age_seconds) > 900
          and max by (model) (prefixq_workers) > 0
          unless max by (model) (rate(prefixq_jobs_total[15m])) > 0
          unless sum by (model) (rate(prefixq_step_tokens_sum[15m])) > 0
          unless on () prefixq_disk_full{disk="database"} == 1
          unless on () prefixq_broker_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} has jobs and workers, and nothing is being computed."
          runbook: docs/runbook.md#prefixqqueuestuck

      - alert: PrefixqJobsFailing
        expr: >
          max by (model) (increase(prefixq_jobs_total{outcome="failed"}[15m])) > 5
          and max by (model) (rate(prefixq_jobs_total{outcome="failed"}[15m]))
          > 0.05 * sum by (model) (max by (model, outcome) (rate(prefixq_jobs_total[15m])))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: More than 5% of the jobs for {{ $labels.model }} fail.
          runbook: docs/runbook.md#prefixqjobsfailing

      - alert: PrefixqDeadlineAtRisk
        expr: >
          min by (model) (prefixq_queue_deadline_seconds) < 4 * 3600
          and sum by (model) (max by (model, state) (prefixq_queue_jobs))
          / max by (model) (rate(prefixq_jobs_total{outcome="completed"}[15m]))
          > min by (model) (prefixq_queue_deadline_seconds)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: At this rate the queue of {{ $labels.model }} outlasts a batch's completion window.
          runbook: docs/runbook.md#prefixqdeadlineatrisk

      - record: model:prefixq_prefill_tokens:rate15m
        expr: sum by (model) (rate(prefixq_prefill_tokens_total[15m]))
      - record: model:prefixq_cached_tokens:rate15m
        expr: sum by (model) (rate(prefixq_cached_tokens_total[15m]))
      - record: model:prefixq_cached_share:rate15m
        expr: >
          model:prefixq_cached_tokens:rate15m
          / (model:prefixq_cached_tokens:rate15m + model:prefixq_prefill_tokens:rate15m > 1)

      - alert: PrefixqReuseCollapsed
        expr: >
          sum by (model) (rate(prefixq_recomputed_tokens_total[15m])) > 0.25 * (model:prefixq_prefill_tokens:rate15m > 1)
          or model:prefixq_cached_share:rate15m < 0.5 * (avg_over_time(model:prefixq_cached_share:rate15m[1d]) > 0.5)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} reuses far less than it could, or than it did."
          runbook: docs/runbook.md#prefixqreusecollapsed

      - alert: PrefixqCheckpointsRejected
        expr: sum by (model) (increase(prefixq_checkpoint_reads_total{outcome!~"ok|skipped"}[30m])) > 2
        labels: { severity: warning }
        annotations:
          summary: Checkpoints of {{ $labels.model }} are damaged, gone or out of reach.
          runbook: docs/runbook.md#prefixqcheckpointsrejected

      - alert: PrefixqCheckpointsNotWritten
        expr: >
          sum by (model) (increase(prefixq_checkpoint_writes_total{outcome!~"ok|skipped"}[30m]))
          > 2 + sum by (model) (increase(prefixq_checkpoint_writes_total{outcome="ok"}[30m]))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Most checkpoints of {{ $labels.model }} are not written.
          runbook: docs/runbook.md#prefixqcheckpointsnotwritten

      - alert: PrefixqKernelReplaced
        expr: max by (model) (prefixq_kernel_fallbacks) > 0
        labels: { severity: warning }
        annotations:
          summary: A worker of {{ $labels.model }} runs on slower kernels.
          runbook: docs/runbook.md#prefixqkernelreplaced
