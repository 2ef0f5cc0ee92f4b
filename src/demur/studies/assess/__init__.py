"""`demur assess` and `TriagePolicy`."""
