"""For every Python that a test starts. Importing torch and diffusers makes a million objects that
last, and by default the collector's walks over them take as long as the import."""

import gc

gc.set_threshold(100_000)
