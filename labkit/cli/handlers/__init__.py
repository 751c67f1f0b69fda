"""What the longer subcommands do and print. These modules are imported only when one runs."""
