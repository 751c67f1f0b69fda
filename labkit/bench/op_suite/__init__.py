"""`profile.suite`: a model's calls of one op, from its trace or caught as it runs, as cases."""
