"""labkit's side of ComfyUI's model management: asking for memory, and giving it back."""

import dataclasses
import logging
import weakref
from typing import Any

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import nn

from labkit.vae.direction import Direction
from labkit.vae.runner import Runner

_RUNNERS = weakref.WeakKeyDictionary[nn.Module, dict[Direction, Runner]]()
_DECLARED = weakref.WeakKeyDictionary[nn.Module, Any]()
_ON_LOAD, _ON_UNLOAD, _KEY = "on_load_after", "on_detach_after", "labkit"
_PATCHES = (
    "patches", "object_patches", "object_patches_backup", "weight_wrapper_patches", "injections",
)  # fmt: skip


def runner_of(vae: Any, direction: Direction) -> Runner:
    """It belongs to the module, which copies of a `comfy.sd.VAE` share, and dies with that."""
    model = getattr(vae, "first_stage_model", None)
    runners = _RUNNERS.setdefault(vae if model is None else model, {})
    if direction not in runners:
        runners[direction] = Runner(
            direction,
            lambda text, category: logging.warning("%s", text),
            interrupts=(model_management.InterruptProcessingException,),
        )
    return runners[direction]


def load(vae: Any, required_bytes: int) -> None:
    """ComfyUI evicts other models until so much is free."""
    model_management.load_models_gpu(
        [vae.patcher], memory_required=required_bytes, force_full_load=vae.disable_offload
    )


def is_loaded_as_it_is(vae: Any) -> bool:
    """Under dynamic VRAM a load takes longer than a call, and labkit needs only its patches."""
    patcher = vae.patcher
    return (
        is_dynamic(vae)
        and _is_listed(patcher)
        and not any(getattr(patcher, name, True) for name in _PATCHES)
        and not patcher.get_all_callbacks(_ON_LOAD)
        and patcher.model.current_weight_patches_uuid == patcher.patches_uuid
    )


def make_room(vae: Any, runner: Runner, required_bytes: int) -> None:
    """For a VAE that is loaded already. ComfyUI would not evict what its other half keeps."""
    if _free_bytes(vae) < required_bytes + model_management.minimum_inference_memory():
        for other in set(_RUNNERS[vae.first_stage_model].values()) - {runner}:
            other.release()
        load(vae, required_bytes)


def is_dynamic(vae: Any) -> bool:
    """Then the module's weights stay on the host, and ComfyUI pages copies in and out."""
    return bool(getattr(vae.patcher, "is_dynamic", bool)())


def declare_kept(vae: Any, runner: Runner) -> None:
    """Dynamic VRAM takes a VAE's pages without unloading it, and would never take labkit's.

    So an empty model stands for those in ComfyUI's list, and is unloaded when room is short.
    """
    if runner.engine is None or not is_dynamic(vae):
        return
    model = vae.first_stage_model
    if model not in _DECLARED:
        _DECLARED[model] = ModelPatcher(LabkitWeights(), vae.device, torch.device("cpu"))
        _RUNNERS[_DECLARED[model].model] = _RUNNERS[model]
        release_on_unload(_DECLARED[model])
    if _is_listed(_DECLARED[model]):
        return
    if model_management.get_free_memory(vae.device) > model_management.minimum_inference_memory():
        model_management.load_models_gpu([_DECLARED[model]])
    else:  # loading it would evict others
        runner.release()


class LabkitWeights(nn.Module):
    """ComfyUI's log gives this name."""


def release_on_unload(patcher: Any) -> None:
    if not patcher.get_callbacks(_ON_UNLOAD, _KEY):
        patcher.add_callback_with_key(_ON_UNLOAD, _KEY, _unloaded)


@dataclasses.dataclass(frozen=True)
class FreeMemory:
    """By ComfyUI's count, which includes the weights that it would evict on demand."""

    patcher: Any  # a weak reference

    @classmethod
    def of(cls, vae: Any) -> "FreeMemory | None":
        is_known = (
            hasattr(vae.patcher, "get_free_memory") and torch.device(vae.device).type != "cpu"
        )
        return cls(weakref.ref(vae.patcher)) if is_known else None

    def __call__(self, device: torch.device) -> int:
        return int(self.patcher().get_free_memory(device))


def _is_listed(patcher: Any) -> bool:
    return any(each.model is patcher for each in model_management.current_loaded_models)


def _free_bytes(vae: Any) -> int:
    return int((FreeMemory.of(vae) or model_management.get_free_memory)(vae.device))


def _unloaded(patcher: Any, unpatch_all: bool) -> None:
    # ComfyUI also detaches a model without unloading it, each time that it is asked for again.
    if unpatch_all:
        for runner in _RUNNERS.get(patcher.model, {}).values():
            runner.release()
