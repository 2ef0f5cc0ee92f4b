"""One study for each command: what it runs, its results and its pages."""
