"""Views of particular studies, such as solvers, scorecards, replays and histories."""
