"""The HTTP API, and the server that mounts the workbench beside it."""
