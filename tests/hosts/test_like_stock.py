"""Whatever works on a stock VAE works on an accelerated one, and gives the same."""

import copy
import io
import os
import pickle
import signal
import threading
from unittest import mock

import pytest
import torch
from helpers import clip_latent, decoding, relative_error, small_causal_vae, small_vae
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import labkit
from labkit.vae.families import offload
from labkit.vae.run import clips, engine

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:labkit is using the VAE's own decode. the (call|latent|VAE)"
    ),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


class Decode(nn.Module):
    def __init__(self, vae):
        super().__init__()
        self.vae = vae

    def forward(self, z):
        return self.vae.decode(z, return_dict=False)[0]


def weight_gradient(model, z):
    model.vae.decoder.conv_in.requires_grad_()
    model(z).square().sum().backward()
    return model.vae.decoder.conv_in.requires_grad_(False).weight.grad


def functional_gradient(model, z):
    name, bias = "vae.decoder.conv_in.bias", model.vae.decoder.conv_in.bias
    return func.grad(lambda b: func.functional_call(model, {name: b}, z).square().sum())(bias)


def dual_tangent(model, z):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(z, z.flip(2)))).tangent


def counted_flops(model, z):
    with FlopCounterMode(display=False) as counter:
        model(z)
    return torch.tensor(float(counter.get_total_flops()))


def saved_whole(model, z):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)(z)


def replica(model, z):
    twin = model.vae._replicate_for_data_parallel()
    twin._parameters, twin._modules["post_quant_conv"] = {}, nn.Identity()
    return twin.decode(z).sample


USES = {
    "weight gradient": weight_gradient,
    "func.grad of weights": functional_gradient,
    "grad of vmap": lambda m, z: func.grad(lambda x: func.vmap(m)(x).square().sum())(z[:, None]),
    "vmap": lambda m, z: func.vmap(m)(z[:, None]),
    "jvp": lambda m, z: func.jvp(m, (z,), (z.flip(2),))[1],
    "dual numbers": dual_tangent,
    "functionalize": lambda m, z: func.functionalize(m)(z),
    "jit.trace": lambda m, z: torch.jit.trace(m, z)(-z),
    "make_fx": lambda m, z: make_fx(m)(z)(-z),
    "make_fx before dispatch": lambda m, z: make_fx(m, pre_dispatch=True)(z)(-z),
    "export": lambda m, z: torch.export.export(m, (z,)).module()(-z),
    "FLOP counter": counted_flops,
    "torch.save": saved_whole,
    "replica": replica,
    "empty batch": lambda m, z: torch.tensor(m(z[:0]).shape).float(),
}


def plain_vae():
    return small_vae((8,), mid_block_add_attention=False)  # PyTorch's attention has no jvp


@pytest.mark.parametrize("use", USES)
def test_a_use_gives_the_stock_result_and_later_decodes_are_still_labkits(use):
    stock, z = Decode(plain_vae()), torch.randn(2, 4, 3, 3)
    ours = copy.deepcopy(stock)
    handle, image = labkit.accelerate(ours.vae), stock(z)
    ours(z)
    assert relative_error(USES[use](ours, z), USES[use](stock, z)) < 1e-5
    assert relative_error(ours(z), image) < 1e-5 and handle.stats()["fallback"] is None


@pytest.mark.parametrize("use", ["grad of vmap", "vmap", "jvp", "dual numbers"])
def test_a_decoder_is_transformed_like_its_vae(use):
    vae, z = plain_vae(), torch.randn(2, 4, 3, 3)
    assert torch.equal(USES[use](labkit.Decoder(vae), z), USES[use](Decode(vae), z))


def test_a_trainable_encoder_or_no_grad_keeps_the_engine():
    vae, z = plain_vae(), torch.randn(1, 4, 2, 2)
    handle = labkit.accelerate(vae)
    vae.encoder.train().requires_grad_()
    assert not vae.decode(z).sample.requires_grad and handle.stats()["kernels"] == "torch"
    with torch.no_grad():
        vae.train().requires_grad_().decode(z)
    assert handle.stats()["fallback"] is None


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_a_decoder_has_its_options_and_its_own_vae(copied):
    vae, z = plain_vae(), torch.randn(1, 4, 2, 2)
    first = (decoder := labkit.Decoder(vae, "fp16", "1GiB"))(z)
    twin = copied(decoder)
    vae.decoder.conv_out.bias += 1
    assert torch.equal(twin(z), first) and twin.stats()["plan"]["precision"] == "fp16"
    assert twin.stats()["calls"] == 1 and twin._runner.setting.budget_bytes == 2**30


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_child_that_is_forked_while_another_thread_decodes_can_decode():
    vae, z = plain_vae(), torch.randn(1, 4, 2, 2)
    decoder, inside, done = labkit.Decoder(vae, "fp32"), threading.Event(), threading.Event()
    expected, real = decoder(z), engine.execute

    def stalled(*args, **kwargs):
        if threading.current_thread() is thread:
            with decoder._runner.setting.pools(z.device)._lock:
                inside.set()
                done.wait()
        return real(*args, **kwargs)

    with mock.patch.object(engine, "execute", stalled):
        (thread := threading.Thread(target=decoder, args=(z,))).start()
        assert inside.wait(60)
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                torch.set_num_threads(1)  # OpenMP itself does not survive a fork
                os._exit(relative_error(decoder(z), expected) > 1e-5 or not decoder.stats()["plan"])
            finally:
                os._exit(2)
        done.set()
        thread.join()
    assert os.waitpid(child, 0)[1] == 0


def fail_with(error):
    return lambda patch: patch.setattr(engine, "execute", mock.Mock(side_effect=error))


def on_device(name):
    return lambda patch: patch.setattr(offload, "execution_device", lambda *_: torch.device(name))


OBSTACLES = {
    "needs PyTorch 2.9": lambda patch: patch.setattr(torch, "__version__", "2.8.0+cu128"),
    "does not run on mps": on_device("mps"),
    "does not run on xpu": on_device("xpu"),
    "failed with AttributeError": fail_with(AttributeError("conv")),
    "failed with OutOfMemoryError": fail_with(
        [torch.OutOfMemoryError(f"out of memory: {size} MiB") for size in range(99)]
    ),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_where_the_engine_cannot_run_the_host_decodes_with_one_notice(cause, monkeypatch):
    vae, z = plain_vae(), torch.randn(1, 4, 2, 2)
    expected, handle = vae.decode(z).sample, labkit.accelerate(vae)
    OBSTACLES[cause](monkeypatch)
    with pytest.warns(UserWarning, match=cause) as notices:
        assert all(torch.equal(vae.decode(z).sample, expected) for _ in range(2))
    assert len(notices) == 1 and cause in handle.stats()["fallback"]
    assert handle.stats()["kernels"] is None and decoding(handle).engine is None
    monkeypatch.undo()
    assert relative_error(vae.decode(z).sample, expected) < 1e-5 and handle.stats()["plan"]


def test_a_stream_whose_engine_fails_midway_ends_with_the_hosts_frames(monkeypatch):
    vae = small_causal_vae()
    latent = clip_latent(vae, 4, 2, 2)
    pieces = (decoder := labkit.Decoder(vae, chunk=1)).stream(latent)
    first = next(pieces)
    monkeypatch.setattr(clips, "execute", mock.Mock(side_effect=RuntimeError("no kernel")))
    with pytest.warns(UserWarning, match="no kernel"):
        clip = torch.cat([first, *pieces], 2)
    assert first.shape[2] < 13 and relative_error(clip, vae.decode(latent).sample) < 1e-4
    assert decoder.stats()["calls"] == 1


@pytest.mark.parametrize("kind", ["clip", "images", "fallback"])
def test_a_stream_decodes_the_latent_as_it_was_given(kind):
    vae = small_causal_vae() if kind == "clip" else plain_vae()
    latent = clip_latent(vae, 3, 2, 2) if kind == "clip" else torch.randn(2, 4, 2, 2)
    expected = vae.decode(latent).sample
    pieces = labkit.Decoder(vae, chunk=1).stream(latent.requires_grad_(kind == "fallback"))
    latent.detach().zero_()
    assert relative_error(torch.cat(list(pieces), 2 * (kind == "clip")), expected) < 1e-4
