"""The `conv` suite, its cases, MIOpenDriver command lines, and the workspace query study."""
