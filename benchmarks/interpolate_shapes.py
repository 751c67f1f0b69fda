"""Shapes that the interpolate suite's grid lacks: few or odd planes, tiny images, large scales."""

import itertools

import labkit

PROBLEMS = [
    ("bilinear", "1x3x2161x3841", 0.37),  # a photograph
    ("bicubic", "1x3x2161x3841", 2),
    ("nearest", "1x3x2161x3841", 2),
    ("bilinear", "4x21x520x520", 8),  # a segmentation head
    ("bilinear", "8x512x60x60", 30),  # pyramid pooling
    ("bicubic", "4x768x48x48", 0.125),  # position embeddings
    ("bicubic", "4x768x37x37", 1.1),
    ("nearest", "2x512x128x128", 2),  # a decoder
    ("nearest", "16x64x129x129", 0.25),
    ("linear", "1x2x6615000", 3),  # a song
    ("nearest-exact", "7x11x100003", 1.3),
    ("trilinear", "1x1x257x257x181", 1.7),  # a scan
    ("trilinear", "2x14x128x128x64", 4),
]

suite = labkit.suites.interpolate()
suite.name = "interpolate shapes"
suite.cases = [
    {"mode": mode, "rank": f"{shape.count('x') + 1}-D", "direction": direction, "layout": layout}
    | {"dtype": "bf16", "scale": scale, "shape": shape}
    for (mode, shape, scale), direction, layout in itertools.product(
        PROBLEMS, ("forward", "backward"), ("contiguous", "channels-last")
    )
]
