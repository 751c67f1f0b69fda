"""`labkit.Variant`: a function with a setup and settings, and the search for its best setting."""
