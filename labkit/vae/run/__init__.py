"""Runs plans.

`interpreter` takes a program's steps, whatever they are of. `sweeps` gives it an image's strips,
with their `spills` to the host, and `clips` a clip's tiles and chunks, from the frames of a
`clip_source`. `engine` holds the packed weights and the memory, `cuda_graphs` and `workspace` among
it, and `video_stream` hands a clip over piece by piece. `finite` checks results, and `monitor`
counts calls.
`side_stream` lets small jobs pass the kernels that a GPU has queued.
"""
