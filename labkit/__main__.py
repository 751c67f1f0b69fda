from labkit.cli import _main

_main()
