"""A suite's source code: where it was written, its hash, and reloading it after an edit."""
