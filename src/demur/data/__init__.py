"""The records that every layer shares: cases, cohorts, recipes and policies."""
