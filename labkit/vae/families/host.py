"""What a family says of each host, beside the names of its layers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from labkit.vae.families.stock import is_stock


class Host(ABC):
    # Whether the encoder's graph gives means and log-variances. If not, it gives the latent.
    GIVES_MOMENTS: ClassVar[bool] = True

    @abstractmethod
    def knows(self, model: Any) -> bool: ...


class Interface(NamedTuple):
    """Of one of diffusers' classes."""

    decode: tuple[str, ...] = ("z", "return_dict")  # that method's parameters
    encode: tuple[str, ...] = ("x", "return_dict")
    encoded: str = "modeling_outputs.AutoencoderKLOutput"  # its result's class, in diffusers.models
    takes_only_images: bool = False
    tiles_patches: bool = False  # whether it measures a tile after it has made patches of pixels


class DiffusersHost(Host):
    CLASSES: ClassVar[dict[str, Interface]]

    def knows(self, model: Any) -> bool:
        return is_stock(model, *self.CLASSES)
