"""TAESD, the tiny autoencoder for previews, and its versions for SDXL, SD3 and Flux.1."""

from collections.abc import Sequence
from typing import Any, ClassVar

from labkit.vae.families import layers
from labkit.vae.families.host import DiffusersHost, Host, Interface
from labkit.vae.families.stock import has_only, is_stock, parameter, plain, require
from labkit.vae.graph.network import INPUT, Builder, Graph
from labkit.vae.graph.op import Op, Value
from labkit.vae.graph.ops.elementwise import Add, Affine, SoftClamp
from labkit.vae.graph.ops.product import Linear
from labkit.vae.graph.ops.resample import Nearest

_LATENT_LIMIT = 3.0


def decoder(host: Any, model: Any) -> Graph:
    (scaling, modules), graph = host.decoder(model), Builder()
    x = _sequence(graph, host, modules, graph.chain(INPUT, *scaling, SoftClamp(_LATENT_LIMIT)))
    graph.add(Affine(2.0, -1.0), x)
    return Graph(graph.nodes, modules[0].weight.shape[1])


def encoder(host: Any, model: Any) -> Graph:
    (scaling, modules), graph = host.encoder(model), Builder()
    graph.chain(_sequence(graph, host, modules, graph.add(Affine(0.5, 0.5), INPUT)), *scaling)
    return Graph(graph.nodes, modules[0].weight.shape[1])


def _sequence(graph: Builder, host: Any, modules: Sequence[Any], x: Value) -> Value:
    for layer in modules:
        if (name := type(layer).__name__) == "Conv2d":
            x = graph.add(layers.zero_padded(layer, stride=2 if layer.stride[0] == 2 else 1), x)
        elif name == "Upsample":
            layers.check_nearest(plain(layer, name))
            x = graph.add(Nearest(), x)
        elif name.endswith("Block"):
            block = has_only(host.block(layer), "conv skip fuse")
            y = _sequence(graph, host, plain(block.conv, "Sequential"), x)
            if not layers.is_identity(block.skip):
                x = graph.add(Linear(*layers.pointwise(block.skip)), x)
            x = graph.chain(graph.add(Add(), y, x), *layers.activation(block.fuse))
        else:
            x = graph.chain(x, *layers.activation(layer))
    return x


class _Diffusers(DiffusersHost):
    GIVES_MOMENTS = False
    CLASSES: ClassVar = {
        "AutoencoderTiny": Interface(
            ("x", "generator", "return_dict"),
            encoded="autoencoders.autoencoder_tiny.AutoencoderTinyOutput",
            takes_only_images=True,
        )
    }

    def decoder(self, vae: Any) -> tuple[list[Op], Any]:
        """What scales the latent, and the layers."""
        return [], plain(plain(vae.decoder, "DecoderTiny").layers, "Sequential")

    def encoder(self, vae: Any) -> tuple[list[Op], Any]:
        return [], plain(plain(vae.encoder, "EncoderTiny").layers, "Sequential")

    def block(self, layer: Any) -> Any:
        return plain(layer, "AutoencoderTinyBlock")


class _ComfyUI(Host):
    GIVES_MOMENTS = False
    _HOME = "comfy.taesd.taesd"

    def knows(self, model: Any) -> bool:
        return is_stock(model, "TAESD", home=self._HOME)

    def decoder(self, model: Any) -> tuple[list[Op], Any]:
        clamp, *modules = self._layers(model.taesd_decoder, "Decoder")
        plain(clamp, "Clamp", self._HOME)
        scale, shift = parameter(model, "vae_scale"), parameter(model, "vae_shift")
        return [Affine(1.0, shift, is_inverse=True), Affine(scale, 0.0)], modules

    def encoder(self, model: Any) -> tuple[list[Op], Any]:
        scale, shift = parameter(model, "vae_scale"), parameter(model, "vae_shift")
        scaling: list[Op] = [Affine(scale, 0.0, is_inverse=True), Affine(1.0, shift)]
        return scaling, self._layers(model.taesd_encoder, "Encoder")

    def block(self, layer: Any) -> Any:
        return plain(layer, "Block", self._HOME)

    def _layers(self, net: Any, name: str) -> Any:
        is_flux2 = is_stock(net, f"{name}Flux2", home=self._HOME)
        require(not is_flux2, "labkit has no lowering for Flux.2's TAESD, which has GroupNorms")
        is_older = is_stock(net, "Sequential")
        return plain(net, "Sequential") if is_older else plain(net, name, self._HOME)


HOSTS: dict[str, Any] = {"diffusers": _Diffusers(), "comfyui": _ComfyUI()}
