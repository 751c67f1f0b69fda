"""Plotly figures: a Lab's charts, heat maps and timelines."""
