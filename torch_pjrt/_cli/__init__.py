"""The `torch-pjrt` command. Scripts run in child processes, and only `info` imports torch."""
