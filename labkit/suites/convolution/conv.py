"""The `conv` suite: every solver on the decoder's own shapes, or on those of MIOpenDriver lines."""

import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import torch

from labkit import devices, text_files
from labkit.bench.definition import NotApplicable, Work
from labkit.bench.reproduce import reproducible
from labkit.bench.suite import Suite
from labkit.errors import InputError, switch
from labkit.ops.conv.database import Database
from labkit.ops.conv.operands import Operands, Result
from labkit.ops.conv.registry import SOLVERS
from labkit.ops.conv.select import fusing_bytes, immediate
from labkit.ops.conv.solver import Solver
from labkit.results.cases import Case, case_id
from labkit.suites import suite_options
from labkit.suites.convolution import miopen
from labkit.suites.convolution.conv_cases import canonical, case_of, problem_of
from labkit.suites.convolution.work import conv_work
from labkit.vae.families.diffusers_vae import graph_of
from labkit.vae.files.models import seeded_vae
from labkit.vae.graph.op import Mode
from labkit.vae.graph.ops.norm import GroupNorm
from labkit.vae.plan.memory import convolutions
from labkit.vae.sizes import input_size, plain_program

_SIZES = {"cpu": "128x128", "cuda": "1024x1024"}
_QUICK_SIZE, _QUICK_CASES = "32x32", 4
_TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 2e-3, "bf16": 1e-2}
_BASELINE = "vendor"
_NOTE = "Random data, checked against float64. Weights are packed beforehand."
_SLOW = ' This CPU emulates half precision, very slowly: try dtype="fp32" and batch=1.'


@reproducible
def conv(
    *,
    commands: text_files.PathLike | Sequence[str] | None = None,
    size: str | Sequence[int] | None = None,
    dtype: str | None = None,
    batch: int | None = None,
    device: devices.DeviceLike = None,
    quick: bool = False,
) -> Suite:
    """Build a suite that compares labkit's convolution algorithms with the vendor's library.

    By default, the cases are the convolutions in a Stable Diffusion VAE's decode. An algorithm that
    does not apply to a case has the status "skipped". The suite does not change what `Decoder.tune`
    has chosen.

    Args:
        commands: MIOpenDriver command lines whose convolutions to measure instead. Give text, a
            list of lines, or the path of a file. None means the decode's convolutions.
        size: The width and height of the decoded image, such as "512x512" or `(512, 512)`. It
            cannot be combined with `commands`. None means a size that suits the device.
        dtype: "fp32", "bf16" or "fp16", for every case. None keeps what `commands` say. For a
            decode it means fp32 on a CPU, and on a GPU bf16, or fp16 if the GPU lacks bf16.
        batch: The batch size for every case. None keeps what `commands` say, or means 1 for a
            decode.
        device: The device to measure on, such as "cpu", "cuda:1" or a `torch.device`. None means
            the current GPU if there is one, and otherwise the CPU.
        quick: If True, only the first four cases are kept, and each is timed briefly. The default
            `size` is then small, and the default `batch` is 1.

    Returns:
        A `Suite`. Its results have three more columns. `workspace_bytes` is the algorithm's
        temporary memory, `winner` marks each case's fastest algorithm, and `default` marks the one
        that labkit picks without tuning.
    """
    where, quick = devices.resolve(device), switch("quick", quick)
    changes = {"dtype": dtype, "batch": batch}
    changes = {name: value for name, value in changes.items() if value is not None}
    like: Case = {"width": 64, "height": 64, "inputs": 96, "outputs": 96}
    like = canonical(**like, **{"dtype": devices.fast_dtype(where), **changes})
    if commands is None:
        default_size = _QUICK_SIZE if quick else _SIZES[where.type]
        listing = miopen.Listing(_decoder_cases(size or default_size, like["dtype"], where), [])
    elif size is not None:
        raise InputError("give either commands or the size of a decode, not both")
    else:
        listing = _read(commands)
    if quick:
        listing = listing._replace(cases=[case | {"batch": 1} for case in listing.cases])
    suite = ConvSuite(listing, like, changes, where, suite_options.max_time_s(quick) / 5)
    if quick:
        suite.cases = suite.cases[:_QUICK_CASES]
    return suite


class ConvSuite(Suite):
    """A `Suite` of convolution algorithms, as `labkit.suites.conv` returns it."""

    def __init__(
        self,
        listing: miopen.Listing,
        like: Case,
        changes: Case,
        device: torch.device,
        max_time_s: float,
    ) -> None:
        self._changes = changes
        cases = self._changed(listing.cases)
        # Shapes may be added later, so each kind stands in. What none can use gets no column.
        kinds: list[Case] = [
            {"outputs": 512},
            {"filter": 1},
            {"upsample": True},
            {"prologue": "norm"},
        ]
        samples = [problem_of(case, device) for case in [*cases, *(like | kind for kind in kinds)]]
        solvers = [solver for solver in SOLVERS.values() if any(map(solver.is_applicable, samples))]
        solvers.sort(key=lambda solver: not solver.name.startswith(_BASELINE))
        emulated = not all(p.on_gpu or devices.cpu_has_arithmetic(p.dtype) for p in samples)
        super().__init__(
            "conv",
            cases,
            lambda **case: _Job(problem_of(case, device), torch.initial_seed()),
            {solver.name: _variant(solver) for solver in solvers},
            _BASELINE,
            reference=_reference,
            tolerance=self._tolerance_of,
            work=self._work_of,
            note=_NOTE + _SLOW if emulated else _NOTE,
            device=device,
            max_time_s=max_time_s,
        )
        self._like, self._skipped = like, listing.skipped

    def _pasted(self, content: bytes, name: str) -> miopen.Listing:
        """What was pasted or uploaded in a notebook."""
        listing = _read_bytes(content, name)
        return listing._replace(cases=self._changed(listing.cases))

    def _changed(self, cases: list[Case]) -> list[Case]:
        changed = (canonical(**case | self._changes) for case in cases)
        return list({case_id(case): case for case in changed}.values())

    def _extended(self, table: pd.DataFrame) -> pd.DataFrame:
        """With each solver's workspace, each case's winner, and what Immediate picks by rule."""
        workspaces, defaults = [], []
        for row in table.itertuples():
            solver = SOLVERS.get(row.variant) if row.n else None
            problem = solver and problem_of(row.params, self._device)
            workspaces.append(solver.workspace_bytes(problem) if solver and problem else math.nan)
            defaults.append(bool(problem and immediate(problem, Database(None)) is solver))
        times_s = table["median_s"].where(table["status"] == "ok").astype(float)
        winner = times_s == times_s.groupby(table["measurement"]).transform("min")
        return table.assign(workspace_bytes=workspaces, winner=winner, default=defaults)

    def _tolerance_of(self, **case: Any) -> float:
        return _TOLERANCES["tf32" if problem_of(case, self._device).conv_rounds else case["dtype"]]

    def _work_of(self, **case: Any) -> Work:
        problem = problem_of(case, self._device)
        depth = problem.depth * (4 / 9 if problem.upsample else 1) + problem.shortcut
        added = (problem.shortcut or problem.outputs) * (problem.epilogue == "residual")
        outputs = problem.out_elements // problem.outputs * (problem.outputs + added)
        elements = problem.in_elements + outputs + problem.outputs * problem.depth
        flops = 2 * problem.out_elements * depth
        winograd = SOLVERS["winograd, fp16" if problem.on_gpu else "winograd"].is_applicable(
            problem
        )
        return conv_work(flops, elements, problem.dtype, self._device, winograd=winograd)


class _Job(Operands):
    """Packs for a solver on its first call, which is not timed."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._calls: dict[Solver, Callable[[], Result]] = {}

    def solve(self, solver: Solver) -> Result:
        if solver not in self._calls:
            if not solver.is_applicable(self.problem):
                raise NotApplicable
            self._calls[solver] = self.bind(solver)
        return self._calls[solver]()


def _variant(solver: Solver) -> Callable[[_Job], Result]:
    def solve(job: _Job) -> Result:
        return job.solve(solver)

    vars(solve)["__wrapped__"] = solver.run  # so that a result's code hash follows the solver
    return solve


def _reference(job: _Job) -> Result:
    y = job.exact_output()
    return y, None if job.problem.epilogue == "none" else job.exact_affine(y)


def _decoder_cases(size: str | Sequence[int], dtype: str, device: torch.device) -> list[Case]:
    like = {"width": 512, "height": 512}
    sizes = suite_options.cases_from(size if isinstance(size, str) else [size], like)
    with torch.device("meta"):
        graph = graph_of(seeded_vae())
    cases: list[Case] = []
    for image in sizes:
        *_, height, width = input_size(graph, 1, image["height"], image["width"])
        steps = plain_program(
            graph, 1, height, width, Mode(device), suite_options.torch_dtype(dtype)
        )
        # On a GPU the decoder has kernels of its own for the last. Here it is studied all the same.
        for before, step in itertools.pairwise(steps):
            for problem, _ in convolutions([step]):
                normed = dataclasses.replace(problem, prologue="norm")
                # The norm is timed too if some solver could fuse it.
                has_norm = isinstance(before.op, GroupNorm) and fusing_bytes(normed)
                cases.append(case_of(normed if has_norm else problem))
    return cases


def _read(commands: text_files.PathLike | Sequence[str]) -> miopen.Listing:
    if isinstance(commands, list | tuple) and all(isinstance(line, str) for line in commands):
        commands = "\n".join([*commands, ""])
    if not isinstance(commands, str | os.PathLike):
        raise InputError(
            f"commands are text, a list of lines, or a path, not {type(commands).__name__}"
        )
    typed = isinstance(commands, str) and ("\n" in commands or " -" in commands)
    if typed and not os.path.exists(os.path.expanduser(commands)):
        return _read_bytes(str(commands).encode(errors="replace"), "the commands")
    with text_files.reading(text_files.as_path(commands), miopen.MAX_BYTES) as text:
        return miopen.read(text.stream)


def _read_bytes(content: bytes, name: str) -> miopen.Listing:
    with text_files.reading_bytes(content, name, miopen.MAX_BYTES) as text:
        return miopen.read(text.stream)
