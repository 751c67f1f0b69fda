"""`labkit doctor`: the checks of the `device` and of the `software`, and their `report`."""
