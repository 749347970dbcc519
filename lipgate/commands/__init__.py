"""One module for each command, with `add_arguments(parser)` and `run_command(args) -> int | None` (the exit status).

Heavy libraries are imported inside functions, so that `--help` and usage errors do not load them.
"""
