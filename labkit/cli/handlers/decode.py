"""`labkit decode`: a saved latent to PNG or MP4."""

import contextlib
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit import devices, notices, text_files
from labkit.cli.console import say
from labkit.cli.handlers.media_files import Outputs, check_channels, write_mp4, write_png
from labkit.errors import InputError, is_out_of_memory, one_line, require_choice
from labkit.vae.decoder import Decoder
from labkit.vae.files import latent_scaling, latent_tokens
from labkit.vae.files.latent_file import FPS_RANGE, for_vae, read_latent
from labkit.vae.files.models import load_vae

# The rate that Wan 2.1 makes videos at, and those of the families that differ.
_FPS, _WAN_22_CHANNELS, _WAN_22_FPS = 16, 48, 24
_FPS_BY_CLASS = {
    "AutoencoderKLLTXVideo": 25, "AutoencoderKLLTX2Video": 24, "AutoencoderKLHunyuanVideo15": 24,
}  # fmt: skip
_LTX_TIMESTEP = 0.05  # ComfyUI's, for the versions of LTX-Video that take one


def decode(
    source: Path,
    vae_name: str,
    output: Path,
    *,
    scaling: str | None,
    size: str | None,
    timestep: float | None,
    config: str | None,
    precision: str,
    memory_budget: str | None,
    device: str | None,
    fps: float | None,
    force: bool,
) -> None:
    source, output = text_files.as_path(source), text_files.as_path(output)
    if (ending := output.suffix.lower()) not in (".png", ".mp4"):
        raise InputError(f"the output is a .png or an .mp4 file, not {output.name or output}")
    if fps is not None and not FPS_RANGE[0] <= fps <= FPS_RANGE[1]:
        raise InputError(f"--fps is from {FPS_RANGE[0]} to {FPS_RANGE[1]}, not {fps}")
    if timestep is not None and not 0 <= timestep <= 1:
        raise InputError(f"--timestep is from 0 to 1, not {timestep}")
    if scaling is not None:
        require_choice("--scaling", scaling, latent_scaling.CHOICES)
    size_px = None if size is None else latent_tokens.parse_size(size)

    notes: list[str] = []  # held back, so that an error is the only line printed
    with notices.sent_to(notes.append):
        where, saved = devices.resolve(device), read_latent(source)
        vae = load_vae(vae_name, config=config).to(where)
        decoder = Decoder(vae, precision, memory_budget)
        latent = for_vae(saved, vae, scaling=scaling, size=size_px)
        fps = fps or saved.fps or _usual_fps(vae, latent.shape[1])
        options = _timestep_option(vae, timestep)
        del saved  # a long clip's latent may take gigabytes
        clips = latent.split(1) if latent.ndim == 5 else [latent]
        pictures = latent.shape[0] * (latent.shape[2] if latent.ndim == 5 else 1)
        is_many = (len(clips) if ending == ".mp4" else pictures) > 1
        outputs = Outputs(output, is_many=is_many, overwrites=force)
        outputs.check()
        with outputs.writing():
            for clip in clips:
                with contextlib.closing(_frames(_pieces(decoder, clip, options), ending)) as frames:
                    if ending == ".mp4":
                        write_mp4(outputs.new(), frames, fps)
                    else:
                        for pixels in frames:
                            write_png(outputs.new(), pixels)
    for note in notes:
        notices.show(note)
    first, *others = outputs.paths
    say(f"Wrote {first}" + (f" to {others[-1].name}" if others else ""))


def _timestep_option(vae: Any, timestep: float | None) -> dict[str, Any]:
    if vae.config.get("timestep_conditioning"):
        return {"temb": _LTX_TIMESTEP if timestep is None else timestep}
    if timestep is not None:
        raise InputError("--timestep is for an LTX VAE that takes one, and this VAE does not")
    return {}


def _usual_fps(vae: Any, channels: int) -> float:
    return _FPS_BY_CLASS.get(
        type(vae).__name__, _WAN_22_FPS if channels == _WAN_22_CHANNELS else _FPS
    )


def _frames(pieces: Iterator[Tensor], ending: str) -> Generator[Any, None, None]:
    """Bytes as [height, width, colours], of a batch of images or of one clip."""
    for piece in pieces:
        check_channels(ending, piece.shape[1])
        for frame in piece[0].transpose(0, 1) if piece.ndim == 5 else piece:
            if not frame.isfinite().all():
                raise InputError("the picture holds NaN or infinity: check the VAE's weights")
            levels = frame.float().add(1).mul_(127.5).round_().clamp_(0, 255)
            yield levels.to(torch.uint8).permute(1, 2, 0).contiguous().cpu().numpy()


def _pieces(decoder: Decoder, latent: Tensor, options: dict[str, Any]) -> Iterator[Tensor]:
    try:
        yield from decoder.stream(latent, progress=sys.stderr.isatty(), **options)
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise InputError(f"there is not enough memory for this: {one_line(error)}") from None
        if reason := decoder.stats()["fallback"]:
            raise InputError(f"the VAE's own decode failed ({reason}): {one_line(error)}") from None
        raise
