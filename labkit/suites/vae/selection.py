"""The VAEs that a suite's `family` and `checkpoint` select, by the names that its cases have."""

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from labkit import package_data
from labkit.bench.definition import Work
from labkit.errors import InputError, require_choice
from labkit.results.cases import Case
from labkit.suites import suite_options
from labkit.suites.vae import families, image_models
from labkit.suites.vae.image_models import CaseState, Checkpoint, Model
from labkit.vae.direction import DECODE, Direction
from labkit.vae.files.models import load_vae

Names = str | Sequence[str]

_SEEDED = "The architecture{} with seeded random weights, not a trained checkpoint."
_DEMO = "The small demo VAE, which is trained, on random latents."


class Selection:
    """`choices` are the families that the suite takes. Only the last model is kept."""

    def __init__(
        self,
        choices: Sequence[str],
        checkpoint: Checkpoint,
        device: torch.device,
        direction: Direction = DECODE,
    ) -> None:
        self._choices, self._device, self._direction = choices, device, direction
        self._checkpoint = None if checkpoint is None else os.fspath(checkpoint)
        self.model = functools.lru_cache(maxsize=1)(self._load)
        self.checkpoint_family: str | None = None
        if self._checkpoint is not None:  # a wrong path is refused now, not in every row
            model = self.model(self._checkpoint)
            is_video = model.graph.links_frames
            self.checkpoint_family = families.family_of(model.fp32, is_video=is_video)

    def one(self, family: str | None) -> str:
        """By default the checkpoint's, or else the first of the choices."""
        if family is None:
            return self.checkpoint_family or self._choices[0]
        if isinstance(family, str) and family in families.FAMILIES:
            self._require_kind(family, is_video=family in families.VIDEO)
        require_choice("family", family, self._choices)
        return family

    def several(self, family: Names | None, default: Sequence[str]) -> list[str]:
        """From a list, or from text with commas. A checkpoint's family goes before `default`."""
        if family is None:
            return [self.checkpoint_family] if self.checkpoint_family else list(default)
        names = [name.strip() for name in family.split(",")] if isinstance(family, str) else family
        if not isinstance(names, Sequence) or not names:
            example = ", ".join(self._choices[:2])
            raise InputError(f'family is a list, or text such as "{example}", not {family!r}')
        return [self.one(name) for name in names]

    def name(self, family: str) -> str:
        """A case's `vae`."""
        return self._checkpoint or families.case_name(family, self._device)

    def note(self, chosen: Sequence[str]) -> str:
        if self._checkpoint is not None:
            return f"Weights from {self._checkpoint}."
        are_narrow = {self.name(family) != family for family in chosen}
        if are_narrow == {True, False}:
            return _SEEDED.format("") + " A narrow VAE has fewer channels, for a CPU."
        return _SEEDED.format(", narrowed for a CPU," if True in are_narrow else "")

    def inputs(
        self, width: int, height: int, frames: int, vae: str, dtype: str, batch: int = 1
    ) -> tuple[CaseState, Tensor]:
        model = self.model(vae)
        x = model.random_input(batch, height, width, frames).to(suite_options.torch_dtype(dtype))
        return CaseState(model, x.dtype), x

    def work(
        self, width: int, height: int, frames: int, vae: str, dtype: str, batch: int = 1
    ) -> Work:
        return self.model(vae).work(batch, height, width, suite_options.torch_dtype(dtype), frames)

    def _load(self, name: str) -> Model:
        is_seeded = name != self._checkpoint and families.is_seeded(name)
        vae = families.seeded(name, self._direction) if is_seeded else load_vae(name)
        graph = image_models.checked_graph(vae, name, self._direction)
        self._require_kind(name, is_video=graph.links_frames)
        return Model(vae, self._device, self._direction)

    def _require_kind(self, name: str, *, is_video: bool) -> None:
        if set(self._choices).isdisjoint(families.VIDEO if is_video else families.IMAGE):
            raise image_models.other_kind(name, is_video=is_video)


class Studied(NamedTuple):
    model: Model
    name: str  # a case's `vae`
    family: str
    note: str


def studied(family: str | None, checkpoint: Checkpoint, device: torch.device) -> Studied:
    """The image decoder for a study of many variants.

    On a CPU the default is the demo VAE, since SD would take many minutes.
    """
    vaes = Selection(families.IMAGE, checkpoint, device)
    if family is checkpoint is None and device.type == "cpu":
        return Studied(vaes.model(os.fspath(package_data.DEMO_VAE)), "demo", families.SD, _DEMO)
    name = vaes.name(family := vaes.one(family))
    return Studied(vaes.model(name), name, family, vaes.note([family]))


def clip_cases(sizes: suite_options.Shapes, vae: str, **more: str) -> list[Case]:
    like = {"width": 832, "height": 480, "frames": 81, "vae": vae}
    return suite_options.cases_from(sizes, like | more)


def distinct(cases: Sequence[Case]) -> list[Case]:
    return [case for index, case in enumerate(cases) if case not in cases[:index]]
