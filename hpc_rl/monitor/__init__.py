"""Views of runs for people and dashboards: status, advice, logs, the report and metrics."""
