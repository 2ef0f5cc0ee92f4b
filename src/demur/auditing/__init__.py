"""What is wrong with a cohort: the checks and their report."""
