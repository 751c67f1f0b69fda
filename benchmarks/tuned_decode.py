"""For `labkit run`: the decode with its default solvers and with tuned ones, beside diffusers.

It uses databases of its own, so neither depends on what has been tuned on this machine.
"""

import copy
import os
import tempfile

import torch

import labkit

folder = tempfile.TemporaryDirectory()
sizes = "1024x1024" if torch.cuda.is_available() else "192x192 256x256"
shipped = labkit.suites.decode(sizes=sizes, compile=False)


def inputs(**case: object) -> tuple[object, torch.Tensor]:
    os.environ["LABKIT_SOLVERS"] = f"{folder.name}/empty.sqlite"
    peers, latent = shipped.inputs(**case)
    os.environ["LABKIT_SOLVERS"] = f"{folder.name}/tuned.sqlite"
    peers.tuned = labkit.Decoder(peers.vae)
    print(peers.tuned.tune(latent, mode="find", progress=False).to_string())
    peers.last = copy.deepcopy(peers.vae).to(memory_format=torch.channels_last)
    return peers, latent


suite = labkit.Suite(
    "tuned decode",
    shipped.cases,
    inputs,
    {
        **shipped.variants,
        "labkit, tuned": lambda peers, latent: peers.tuned(latent),
        "diffusers, channels-last": lambda peers, latent: peers.last.decode(latent).sample,
    },
    reference=shipped._reference,
    tolerance=shipped._tolerance,
    metric="wall",
    note=shipped._note,
    max_time_s=5 if torch.cuda.is_available() else 30,
)
