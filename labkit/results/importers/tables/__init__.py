"""Reads anyone's table: a file to sheets, a sheet to a layout, and a layout to result pairs."""
