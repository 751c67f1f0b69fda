"""The check: what a variant is given, all that it produces, and whether the reference agrees."""
