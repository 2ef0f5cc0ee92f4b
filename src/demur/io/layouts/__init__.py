"""One reader for each way that a cohort can be laid out on disk."""
