"""Runs plans.

`interpreter` takes a program's steps, whatever they are of. `sweeps` gives it an image's strips,
with their `spills`, and `clips` a clip's tiles and chunks, from the frames of a `clip_source`.
`engine` holds the packed weights, the `workspace` and the `graphs`, and begins with a `rehearsal`.
`video_stream` hands a clip over piece by piece. `finite` checks results, on a `side_stream` if
more are under way, and `monitor` counts calls.
"""
