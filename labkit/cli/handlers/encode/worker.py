"""One source to the content of its latent's file, in this process or in a worker of Ray's."""

import contextlib
import os
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import labkit
from labkit import devices, notices
from labkit.cli.handlers.encode import image_file, origin, pixels, video_file
from labkit.cli.handlers.encode.frames import Frames
from labkit.cli.handlers.encode.jobs import Job
from labkit.errors import InputError, is_out_of_memory, one_line
from labkit.vae.files import latent_layout, latent_writer
from labkit.vae.files.latent_file import MAX_ELEMENTS
from labkit.vae.files.models import load_vae

_BAR_DELAY_S = 1.0


@dataclass(kw_only=True)
class Options:
    vae: str
    config: str | None
    precision: str
    memory_budget: str | None
    device: str | None
    force: bool
    resume: bool


class Task(NamedTuple):
    job: Job
    is_foreign: bool  # a file that labkit did not write has the latent's name
    earlier: origin.Origin | None  # of the latent that has that name


class Outcome(NamedTuple):
    content: bytes | None = None  # None if it failed, or the earlier latent is up to date
    notes: tuple[str, ...] = ()
    failure: str | None = None
    is_stale: bool = False  # whether the earlier latent is this source's, and out of date


class Worker:
    """It only reads. The command writes, so a worker that dies leaves nothing behind."""

    def __init__(self, options: Options, source: Path) -> None:
        if not os.path.exists(source):
            raise InputError(f"its node has no {source}, and workers read the files themselves")
        self._options, self.device = options, devices.resolve(options.device)
        self._vae = vae = load_vae(options.vae, config=options.config)
        if getattr(vae, "encoder", None) is None:
            raise InputError(f"{options.vae} lacks all or part of its encoder, and can only decode")
        self._intake = pixels.intake_of(vae)
        self.identity: Any = origin.encoder_hash(vae, options.precision)
        self.summary = latent_writer.comfy_warning(vae)
        vae.to(self.device)
        self._encoder = labkit.Encoder(vae, options.precision, options.memory_budget)

    def do(self, task: Task) -> Outcome:
        return self._outcome(task, None)

    def give_up(self, task: Task, reason: str) -> Outcome:
        return self._outcome(task, f"{reason} on it")

    def _outcome(self, task: Task, failure: str | None) -> Outcome:
        (source, target), earlier = task.job, task.earlier
        try:
            now = origin.of_source(source, target, self.identity)
        except InputError as error:
            return Outcome(failure=str(error))
        is_own = earlier is not None and earlier.has_source_of(now)
        is_current = earlier is not None and earlier.has_result_of(now)
        if is_current and self._options.resume:
            return Outcome()
        if (task.is_foreign or (earlier and not is_own)) and not self._options.force:
            what = "is the latent of another file" if earlier else "exists"
            failure = f"{target} {what}; give another output, or --force to replace it"
        if failure is None:
            try:
                return self._encoded(source, now.metadata())._replace(
                    is_stale=is_own and not is_current
                )
            except Exception as error:  # whatever one file does, the others are still encoded
                lack = "there is not enough memory: " if is_out_of_memory(error) else ""
                failure = lack + one_line(error)
        return Outcome(
            failure=f"cannot encode {source}: {failure}", is_stale=is_own and not is_current
        )

    def _encoded(self, source: Path, metadata: dict[str, str]) -> Outcome:
        reader = video_file if source.suffix.lower() in video_file.ENDINGS else image_file
        warned: list[str] = []
        with (
            notices.sent_to(warned.append),
            open(source, "rb") as file,
            reader.opened(file) as frames,
        ):
            latent = self._latent(frames)
        if frames.fps:
            metadata = metadata | {"fps": f"{frames.fps:g}"}
        notes = dict.fromkeys([*frames.notes, *warned])
        return Outcome(latent_writer.file_content(latent, self._vae, metadata), tuple(notes))

    def _latent(self, frames: Frames) -> Tensor:
        """An image VAE makes a batch of a video's frames, as in ComfyUI."""
        parts, numbers = [], 0
        with contextlib.closing(self._results(frames)) as results:
            for result in results:
                mean = result if isinstance(result, Tensor) else result.mode()
                parts.append(latent_writer.as_saved(mean, self._vae))
                if not parts[-1].isfinite().all():
                    raise InputError(
                        "its latent holds NaN or infinity; check the VAE's weights, or try a wider "
                        "--precision"
                    )
                if (numbers := numbers + mean.numel()) > MAX_ELEMENTS:
                    raise InputError(f"its latent passes the limit of {MAX_ELEMENTS:,} numbers")
        return torch.cat(parts, 0 if self._intake.group is None else 2)

    def _results(self, frames: Frames) -> Generator[Any, None, None]:
        bar = {"unit": " frames", "leave": False, "delay": _BAR_DELAY_S, "disable": None}
        with tqdm(frames.arrays, total=frames.count, **bar) as counted:
            frames.arrays = iter(counted)
            pieces = pixels.pieces(frames, self._intake)
            if latent_layout.takes_one_frame(self._vae):
                yield from map(self._encoder, pieces)
            elif self._intake.group is None:
                yield from (self._encoder(piece[:, :, 0]) for piece in pieces)
            else:
                yield from self._encoder.stream(pieces)
