rule_files: [../../deploy/alerts.yml]
tests:
  - name: a stall, restarts and a failed job are noticed, and a job that has ended is not silent
    interval: 1m
    input_series:
      - {series: 'tailrace_running{job_id="1"}', values: 1x10}
      - {series: 'tailrace_quiet_seconds{job_id="1"}', values: 0+60x10}
      - {series: 'tailrace_updated_timestamp_seconds{job_id="1"}', values: 0+60x10}
      - {series: 'tailrace_restarts_total{job_id="1", role="all"}', values: 0 0 1 1 2 2 3 3 3}
      - {series: 'tailrace_restarts_total{job_id="1", role="rollout"}', values: 0 0 0 0 0 0 1 1 1}
      - {series: 'tailrace_running{job_id="2"}', values: 0x10}
      - {series: 'tailrace_updated_timestamp_seconds{job_id="2"}', values: 0x10}
      - {series: 'tailrace_jobs{state="failed"}', values: 4 4 4 4 4 4 5 5 5}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 5m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="TailraceStalled"}', value: 1}
          - {labels: '{alertname="TailraceRestarting"}', value: 1}
          - {labels: '{alertname="TailraceJobFailed"}', value: 1}
