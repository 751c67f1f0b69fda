"""What a Lab says of all its cases: the verdict above the table, and the summary below it."""
