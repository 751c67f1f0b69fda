"""`labkit.Lab`: a suite's results as a table, and the widgets that browse and measure them."""
