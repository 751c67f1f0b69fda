"""Plotly figures: a Lab's charts, heat maps, plots across its cases, and timelines."""
