"""The primitive ops. Families add them to a graph, and no other code lists them."""
