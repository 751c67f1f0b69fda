"""Cases × variants, and their runner. Use it through `labkit.Suite`."""
