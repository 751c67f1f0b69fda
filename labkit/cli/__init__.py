"""The `labkit` command, with a module for each subcommand and `app` as the entry point.

A subcommand imports what it needs only when it runs, so that `--help` does not wait for torch.
"""
