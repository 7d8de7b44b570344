# Prometheus rules for the metrics of `hpc-rl exporter`. Name this file under rule_files.
groups:
  - name: hpc-rl
    rules:
      - alert: HpcRlRunStalled
        expr: hpc_rl_run_quiet_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.user }}'s run has made no progress for {{ $value | humanizeDuration }}."
          description: "`hpc-rl status {{ $labels.run }}` says why."

      - alert: HpcRlGpusIdle
        expr: avg_over_time(hpc_rl_run_idle_gpus[1h]) > 0.5 * (hpc_rl_run_gpus > 0)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Over half of the GPUs of {{ $labels.user }}'s run are idle."
          description: "`hpc-rl status {{ $labels.run }}` says what to change."

      - alert: HpcRlRunRestartsOften
        expr: increase(hpc_rl_run_restarts_total[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: "The trainer of {{ $labels.user }}'s run has restarted over 5 times in an hour."
          description: "`hpc-rl report {{ $labels.run }}` shows what that costs."

      - alert: HpcRlRunNeedsAPerson
        # Alert for one day only, because a run may stay in such a state for ever.
        expr: |
          hpc_rl_run_state{state=~"failed|interrupted|unreadable"} == 1
          and min_over_time(hpc_rl_run_state[1d]) == 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.user }}'s run is {{ $labels.state }}."
          description: "`hpc-rl status {{ $labels.run }}` says why."

      - alert: HpcRlExporterSilent
        expr: time() - hpc_rl_look_timestamp_seconds > 900 or absent(hpc_rl_look_timestamp_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "`hpc-rl exporter` has stopped reading the runs."
