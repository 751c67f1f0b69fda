"""The commands that measure other commits: `run --against REF`, `run --commits` and `bisect`."""
