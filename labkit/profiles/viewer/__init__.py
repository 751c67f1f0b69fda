"""What runs in a profile's page: the flame graph, the timeline and the memory view."""
