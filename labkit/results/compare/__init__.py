"""`labkit.compare`: verdicts, summaries and their warnings, and the regression gate."""
