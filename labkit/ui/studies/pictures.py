"""What a round trip, tiles and precision do to a photograph."""

import base64
import io
import math
from html import escape

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from labkit import units
from labkit.results import formatting
from labkit.results.cases import label
from labkit.results.result_rows import Row
from labkit.suites.vae import image_models
from labkit.suites.vae.photograph import Photograph, Quality, RoundTrip, colours, quality
from labkit.ui import markup
from labkit.vae.decoder import Decoder

_TILES_ACROSS = 2.5  # so that seams cross the picture both ways
_SHARE_OF_FRAME = 0.2
_WHITE_ERROR = 1 / 16  # of the range from black to white


def tiles(photograph: Photograph) -> str:
    """Decoded whole, in blended tiles and in labkit's, and beneath each its difference."""
    vae, latent, scale = photograph.vae, photograph.latent, photograph.scale
    tile = 4 * scale * max(1, round(latent.shape[-1] / _TILES_ACROSS / 4))
    engine = Decoder(vae, "fp32")._current(latent)[1]
    size = engine.sample_of(latent).shape
    frame_bytes, least_bytes = engine.fitter.plan(size).size_bytes, engine.planner.least_bytes(size)
    budget_bytes = max(least_bytes, _SHARE_OF_FRAME * frame_bytes)
    decodes = {
        f"diffusers, blended tiles of {tile}": image_models.blended(vae, latent, tile, scale),
        f"labkit in {units.size(budget_bytes)}": image_models.by_engine(
            Decoder(vae, "fp32", budget_bytes), latent
        ),
    }
    top = [_figure(photograph.whole / 2 + 0.5, "diffusers, whole", "the reference, in fp32")]
    bottom = [
        markup.muted(
            "Beneath each decode is its difference from the whole one. Black is none, and white is "
            f"{255 * _WHITE_ERROR:.0f} levels of 255 or more."
        )
    ]
    for name, image in decodes.items():
        psnr, largest = _format_quality(photograph.quality(image))
        top.append(_figure(image / 2 + 0.5, name, f"PSNR {psnr}"))
        bottom.append(_difference(image, photograph.whole, "", f"largest error {largest}"))
    return _gallery(top + bottom)


def round_trip(original: Tensor, results: dict[str, RoundTrip], weights: str, dtype: str) -> str:
    """The photograph through diffusers and through labkit, and beneath them the differences."""
    height, width = original.shape[2:]
    top = [_figure(original / 2 + 0.5, "original", f"{width}×{height}")]
    images = {name: result.image.clamp(-1, 1) for name, result in results.items()}
    for name, image in images.items():
        psnr, _ = _format_quality(quality(image, original))
        caption = f"PSNR {psnr} · latent error {units.error(results[name].latent_error)}"
        top.append(_figure(image / 2 + 0.5, name, caption))
    about = markup.muted(
        f"Encoded and decoded by {weights} in {dtype}. The PSNR under a picture is against the "
        "original, and the latent error is relative to diffusers' latent in fp32. In a difference, "
        f"black is none, and white is {255 * _WHITE_ERROR:.0f} levels of 255 or more."
    )
    bottom = [about]
    for name, other, reference in [
        ("diffusers", "original", original),
        ("labkit", "diffusers", images["diffusers"]),
    ]:
        _, largest = _format_quality(quality(images[name], reference))
        title = f"{name} − {other}"
        bottom.append(_difference(images[name], reference, title, f"up to {largest}"))
    return _gallery(top + bottom)


def precisions(study: pd.DataFrame, weights: str) -> str:
    rows = study.to_dict("records")
    about = markup.muted(
        f"Speed: {label(rows[0]['params'])}. {rows[0]['note']} "
        f"Quality: a photograph through {weights}, against diffusers in fp32."
    )
    header = ["precision", "time, 95%", "over fp32", "peak memory", "PSNR", "largest error"]
    remarks = markup.warnings(formatting.remarks(rows))
    return (
        f'{markup.style()}<div class="{markup.ROOT}"><div class="lk-about">'
        f"<b>{escape(formatting.conditions(rows[0]))}</b><br>{about}</div>"
        f"{markup.grid(header, map(_precision, rows))}{remarks}</div>"
    )


def _precision(row: Row) -> list[str]:
    ran_as = markup.muted(f"is {row['ran_as']} here") if row["ran_as"] != row["variant"] else ""
    speedup = units.speedup(row["speedup"], row["verdict"])
    return [
        f"<b>{escape(row['variant'])}</b> {ran_as}",
        f"<b>{units.seconds(row['median_s'])}</b> {markup.muted(formatting.spread(row))}",
        markup.tag(speedup, row["verdict"]) if row["verdict"] else speedup,
        units.size(row["peak_bytes"]),
        *_format_quality(Quality(row["psnr_db"], row["largest_error"])),
    ]


def _format_quality(measured: Quality) -> tuple[str, str]:
    psnr = "∞" if measured.psnr_db == math.inf else f"{measured.psnr_db:.1f}"
    levels = np.format_float_positional(255 * measured.largest_error, 2, fractional=False, trim="-")
    return f"{psnr} dB", f"{levels} of 255"


def _gallery(cells: list[str]) -> str:
    return f'{markup.style()}<div class="{markup.ROOT} lk-pictures">{"".join(cells)}</div>'


def _difference(image: Tensor, reference: Tensor, title: str, caption: str) -> str:
    error = (image - reference).abs().amax(1, keepdim=True) / 2
    return _figure(error / _WHITE_ERROR, title, caption)


def _figure(image: Tensor, title: str, caption: str) -> str:
    """`image` is one grey or coloured picture, from 0 to 1."""
    levels = (255 * colours(image)[0].clamp(0, 1)).round().to("cpu", torch.uint8)
    file = io.BytesIO()
    Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy()).save(file, "PNG")
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return (
        f'<figure><img src="{source}" alt="{escape(title or "difference")}">'
        f"<figcaption><b>{escape(title)}</b> {markup.muted(caption)}</figcaption></figure>"
    )
