"""Convolutions: a library of solvers, and the choice among them."""
