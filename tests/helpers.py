import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest
import torch

import labkit
from labkit.bench.peak_memory import Peak
from labkit.ops.conv.database import Database
from labkit.ops.conv.problem import Problem
from labkit.ops.conv.registry import SOLVERS
from labkit.results import result_rows
from labkit.results.cases import case_id
from labkit.vae.direction import DECODE
from labkit.vae.families.diffusers_vae import numbers
from labkit.vae.files.models import seeded_family, seeded_vae
from labkit.vae.plan.planner import Policy

AWKWARD = "=cmd|'/c calc'!A1 \"q\" <img src=x onerror=alert(1)> 100% $(touch pwned) \\ '); --"
ROOT = Path(__file__).resolve().parents[1]
LABKIT = [sys.executable, "-m", "labkit"]
# For a single op, which rounds once or twice.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def public_file(name):
    folder = os.environ.get("LABKIT_TEST_DATA")
    if not folder:
        pytest.skip("needs the folder of public test files in LABKIT_TEST_DATA")
    return Path(folder, name)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()


def small_vae(widths=(16, 32), **config):
    return seeded_vae(widths, **{"layers_per_block": 1, "norm_num_groups": 4, **config})


def small_pipeline():
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 8}
    denoiser = diffusers.DiTTransformer2DModel(**sizes, out_channels=8).eval()
    pipe = diffusers.DiTPipeline(denoiser, small_vae(), diffusers.DDIMScheduler())
    pipe.set_progress_bar_config(disable=True)
    return pipe


def downloaded_vae(name):
    """The folder of a published VAE. Without a network, the test is skipped."""
    import huggingface_hub

    try:
        for file in ("config.json", "diffusion_pytorch_model.safetensors"):
            path = huggingface_hub.hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error}")
    return Path(path).parent


def small_causal_vae(family="Wan 2.1", width=4, **config):
    widths = {"base_dim": width} | ({"decoder_base_dim": width} if family == "Wan 2.2" else {})
    return seeded_family(family, **{**widths, "num_res_blocks": 1, **config})


_LTX_095 = {
    "down_block_types": ("LTXVideo095DownBlock3D",) * 4, "block_out_channels": (8, 16, 16, 32, 32),
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "spatio_temporal_scaling": (True,) * 4, "layers_per_block": (1,) * 5,
    "decoder_block_out_channels": (16, 32, 64), "decoder_layers_per_block": (1,) * 4,
    "decoder_spatio_temporal_scaling": (True,) * 3, "decoder_inject_noise": (False,) * 4,
    "upsample_residual": (True,) * 3, "upsample_factor": (2,) * 3, "timestep_conditioning": True,
    "latent_channels": 8, "spatial_compression_ratio": 32, "temporal_compression_ratio": 8,
}  # fmt: skip
_DC_AE = {
    "latent_channels": 4, "attention_head_dim": 16,
    **{f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in {
        "block_types": ("ResBlock", "ResBlock", "EfficientViTBlock"),
        "block_out_channels": (8, 16, 32), "layers_per_block": (1, 1, 2),
        "qkv_multiscales": ((), (), (5,)),
    }.items()},
}  # fmt: skip
# By name: the family, and settings that make it narrow and shallow.
SMALL_FAMILIES = {
    "Qwen-Image 2.1": ("Qwen-Image 2.1", {
        "base_dim": 4, "decoder_base_dim": 4, "z_dim": 8, "num_res_blocks": 1,
    }),
    "LTX-Video": ("LTX-Video", {
        "block_out_channels": (8, 16, 32, 32), "decoder_block_out_channels": (8, 16, 32, 32),
        "layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5, "latent_channels": 8,
    }),
    "LTX-Video 0.9.5": ("LTX-Video", _LTX_095),
    "LTX-2": ("LTX-2", {
        "block_out_channels": (16, 16, 32, 32), "decoder_block_out_channels": (16, 32, 64),
        "layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 4, "latent_channels": 8,
    }),
    "HunyuanVideo 1.5": ("HunyuanVideo 1.5", {
        "block_out_channels": (8, 8, 16, 32, 32), "layers_per_block": 1, "latent_channels": 4,
    }),
    "DC-AE": ("DC-AE", _DC_AE),
    "TAESD": ("TAESD", {
        "encoder_block_out_channels": (16,) * 4, "decoder_block_out_channels": (16,) * 4,
        "num_encoder_blocks": (1,) * 4, "num_decoder_blocks": (1,) * 4,
    }),
}  # fmt: skip


# Settings for those with fewer levels, whose halos are small enough for small pictures to be tiled.
SHALLOW_FAMILIES = {
    "Qwen-Image 2.1": {"dim_mult": [1, 2, 2], "temperal_downsample": [False, True]},
    "LTX-Video": {
        "patch_size": 2,
        **{f"{half}{name}": value for half in ("", "decoder_") for name, value in {
            "block_out_channels": (8, 16), "layers_per_block": (1, 0, 1),
            "spatio_temporal_scaling": (True, False),
        }.items()},
    },
    "LTX-2": {
        "patch_size": 2, "block_out_channels": (16, 16), "layers_per_block": (0, 1, 1),
        "downsample_type": ("temporal", "spatiotemporal"), "decoder_block_out_channels": (16, 32),
        "decoder_layers_per_block": (1, 0, 1), "upsample_type": ("spatiotemporal", "temporal"),
        "upsample_factor": (2, 2),
    },
    "HunyuanVideo 1.5": {
        "block_out_channels": (8, 8, 16), "layers_per_block": 0, "spatial_compression_ratio": 4,
        "temporal_compression_ratio": 2,
    },
    "DC-AE": {},
    "TAESD": {},
}  # fmt: skip


def by_diffusers(vae, direction, x, **options):
    """An item at a time, since HunyuanVideo 1.5's attention mask does not fit a batch."""
    is_split = "Hunyuan" in type(vae).__name__
    method, items = getattr(vae, direction.method), x.split(1) if is_split else [x]
    if "temb" in options:
        options["temb"] = torch.as_tensor(options["temb"]).to(x).expand(len(x))
    return torch.cat([numbers(method(each, **options, return_dict=False)[0]) for each in items])


def small_family(name, **config):
    family, small = SMALL_FAMILIES[name]
    return seeded_family(family, **small | config)


def unknown_vae():
    """Of a family that labkit has no lowering for. Its latents have three channels."""
    import diffusers

    return (
        diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4).eval().requires_grad_(False)
    )


def tiny_causal_vae(family="Wan 2.1", width=8):
    """Two levels, for Triton's interpreter."""
    levels = {"dim_mult": [2, 2], "temperal_downsample": [True], "num_res_blocks": 0}
    return small_causal_vae(family, width, **levels)


def clip_latent(vae, frames, height, width, items=1):
    return torch.randn(items, vae.config.z_dim, frames, height, width, device=vae.device)


def added_bytes(decoder, call):
    """What `call` gives, and its peak on the CPU by PyTorch's allocator and the pool's mappings."""
    call()  # packs the weights
    decoder._runner.setting.pools(torch.device("cpu")).trim()
    return Peak(torch.device("cpu")).call(call)


def decoding(handle):
    """The runner of an accelerated VAE's decodes."""
    return handle._runners[DECODE]


def make_seamless(vae):
    for module in vae.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"
    return vae


class MakesFolder:
    """When it is unpickled without restriction."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def least_bytes(vae, latent, precision="auto", kind=None, **options):
    """As a user learns it."""
    with pytest.raises(ValueError, match="budget is too small") as refusal:
        (kind or labkit.Decoder)(vae, precision, 0, **options)(latent)
    return int(re.search(r"the least is (\d+) bytes", str(refusal.value))[1])


def preferring(decoder, name):
    """The decoder, which now takes the named solver wherever that is applicable."""

    class Preferring(Policy):
        def solver(self, problem, large_weights):
            is_open = SOLVERS[name].is_applicable(problem)
            return SOLVERS[name] if is_open else super().solver(problem, large_weights)

    decoder._runner.change(policy=Preferring(Database(None)))
    return decoder


def with_plan(decoder, kind, number):
    """The decoder, as if tuning had found that plan the fastest for every size."""

    class Tuned(Policy):
        def tuned(self, subject):
            return f"{kind} {number}"

    decoder._runner.change(policy=Tuned(Database(None)))
    return decoder


def in_batches_of(monkeypatch, latent_pixels):
    monkeypatch.setattr(Policy, "batch", lambda self, pixels: max(1, latent_pixels // pixels))


def small_problem(**changes):
    sizes = {"height": 6, "width": 5, "inputs": 8, "outputs": 4}
    return Problem(**{"device": torch.device("cpu"), "dtype": torch.float32, **sizes, **changes})


def small_suite(variants=None, cases=({"n": 8}, {"n": 16}), **options):
    variants = variants or {"add": lambda x: x + x, "mul": lambda x: 2 * x}
    options = {"device": "cpu", "filler": "none", "max_time_s": 0.01, **options}
    inputs = options.pop("inputs", lambda n: torch.randn(n))
    return labkit.Suite(options.pop("name", "small"), cases, inputs, variants, **options)


def result(time_s, day=0, *, case=None, environment=None, **fields):
    """A row as a run would record it, on that day of 2026. All of one day are one run."""
    case = case or {"n": 1}
    samples_s = [time_s * factor for factor in (0.999, 1, 1.001) * 3]
    device = fields.get("device", "A")
    described = {"device": device, "device_type": "cuda", "driver": "1", "commit": None}
    return (
        result_rows.blank()
        | {"id": uuid.uuid4().hex, "run": f"{day:08}{'0' * 24}-{device}", "suite": "s"}
        | {"measurement": f"{day} {device} {case}", "case": case_id(case), "params": case}
        | {"measured_at": (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(day)).isoformat()}
        | {"variant": "v", "baseline": "v", "status": "ok", "metric": "device", "note": ""}
        | {"median_s": time_s, "n": 9, "samples_s": samples_s, "rounds": list(range(9))}
        | {"device": device, "environment": described | {"versions": {}} | (environment or {})}
        | fields
    )


def wait_until(is_so, timeout_s=120):
    deadline_s = time.monotonic() + timeout_s
    while not (answer := is_so()):
        assert time.monotonic() < deadline_s, "it did not happen"
        time.sleep(0.05)
    return answer


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run(*arguments, command=LABKIT, **options):
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


@contextlib.contextmanager
def browser_page():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on the PATH, or its path in CHROMIUM")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1400, "height": 2400})
        page.set_default_timeout(120_000)
        page.blocked = []

        def block(route):
            page.blocked.append(route.request.url)
            route.abort()

        page.route(lambda url: not url.startswith(("http://127.0.0.1:", "file:")), block)
        yield page
        browser.close()


def type_into(field, text):
    """With real keys, in place of what it holds. Playwright's `fill` presses none."""
    field.click()
    field.press("Control+a")
    field.press("Backspace")
    field.press_sequentially(text)


def free_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        return unused.getsockname()[1]


@contextlib.contextmanager
def jupyter_lab(folder, command=LABKIT):
    """`labkit lab`, started in `folder`. Gives its address and its token."""
    port = free_port()
    token, address = os.urandom(16).hex(), f"http://127.0.0.1:{port}"
    homes = {
        f"JUPYTER_{kind}_DIR": str(folder / ".jupyter") for kind in ("CONFIG", "DATA", "RUNTIME")
    }
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with open(folder / "jupyter.log", "w") as log:
        server = subprocess.Popen(
            [*command, "lab", "--no-browser", f"--port={port}", *offline],
            cwd=folder,
            env={**os.environ, **homes, "JUPYTER_TOKEN": token},
            stdout=log,
            stderr=log,
        )
    try:
        for _ in range(600):
            assert server.poll() is None, (folder / "jupyter.log").read_text()
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{address}/api", timeout=5):
                break
            time.sleep(0.1)
        yield address, token
    finally:
        server.terminate()
        server.wait(60)


def open_and_run(page, address, token, notebook):
    page.goto(f"{address}/lab/tree/{notebook}?token={token}")
    run_all_cells(page)


def run_all_cells(page):
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()


def write_notebook(path, *sources):
    """The first source is the parameters cell."""
    import nbformat

    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    cells[0].metadata["tags"] = ["parameters"]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path
