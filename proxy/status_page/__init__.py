"""The process that serves the status page, /metrics and /healthz."""
