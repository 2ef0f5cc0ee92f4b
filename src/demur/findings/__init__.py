"""The analyses behind each report, as plain data for metrics.json."""
