"""The frames that go into a graph: a whole clip, or one that is read as it is needed."""

import collections
from collections.abc import Iterable

import torch
from torch import Tensor

from labkit.vae.graph.network import INPUT, Graph
from labkit.vae.plan.clips import ENDLESS_FRAMES
from labkit.vae.plan.tiles import Box


class ClipSource:
    """`first` and each of `more` are [items, channels, frames, height, width], on any device."""

    def __init__(self, first: Tensor, more: Iterable[Tensor] | None = None) -> None:
        self._pieces = collections.deque([first])
        self._more = None if more is None else iter(more)
        self.start, self._stop = 0, first.shape[2]  # of the frames that are held
        self.is_whole = more is None
        self.error: Exception | None = None  # of reading, which is the caller's code
        frames = self._stop if self.is_whole else ENDLESS_FRAMES
        self.size = torch.Size((*first.shape[:2], frames, *first.shape[3:]))

    def latent_frames(self, graph: Graph, wanted: int) -> int:
        """So many, or all that the clip has. It reads as far as that takes."""
        if self.error is not None:  # or a retry would take the clip for ended
            raise self.error
        try:
            while self._more is not None and graph.latent_frames(self._stop) < wanted:
                if (piece := next(self._more, None)) is None:
                    self._more = None
                else:
                    self._pieces.append(piece)
                    self._stop += piece.shape[2]
        except Exception as error:
            self.error = error
            raise
        return min(wanted, graph.latent_frames(self._stop))

    def positions(self, graph: Graph, wanted: int) -> int:
        """The same, with those that a graph which looks ahead takes after the clip's end."""
        return min(wanted, self.latent_frames(graph, wanted) + graph.lag)

    def frames(self, start: int, stop: int, box: Box | None = None) -> Tensor:
        """A view, if they lie in one piece."""
        self._require_held(start)
        parts, first = [], self.start
        for piece in self._pieces:
            if start < first + piece.shape[2] and first < stop:
                part = piece[:, :, max(0, start - first) : stop - first]
                if box is not None:
                    part = part[..., box[0].start : box[0].stop, box[1].start : box[1].stop]
                parts.append(part)
            first += piece.shape[2]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def held(self, stop: int) -> list[Tensor]:
        """The pieces that are still there, up to that frame."""
        parts, first = [], self.start
        for piece in self._pieces:
            parts += [piece[:, :, : stop - first]] if first < stop else []
            first += piece.shape[2]
        return parts

    def forget(self, graph: Graph, latent_frame: int) -> None:
        """The pieces that lie before this one, and before the host's last whole step up to it."""
        needed = (graph.frames(INPUT, max(0, latent_frame)) - 1) - graph.frame_step
        while len(self._pieces) > 1 and self.start + self._pieces[0].shape[2] <= needed:
            self.start += self._pieces.popleft().shape[2]

    def rest(self, graph: Graph) -> tuple[int, Tensor]:
        """All that is left, as a clip of its own, and the latent frame that it begins with."""
        self.latent_frames(graph, ENDLESS_FRAMES)
        if graph.spanning:
            self._require_held(0)
        start = self.start + -self.start % graph.frame_step
        return start // graph.stretches[INPUT], self.frames(start, self._stop)

    def _require_held(self, frame: int) -> None:
        if frame < self.start:
            raise RuntimeError(
                "the stream cannot go on after a failure, since this VAE attends to all earlier "
                "frames, and those are gone. Pass the clip as one tensor"
            )
