"""Cases spread over a Ray cluster: a worker for each device, and one case at a time for each."""

import contextlib
import gc
import os
import platform
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from labkit import devices
from labkit.bench.definition import Definition
from labkit.bench.fleet import ray_cluster
from labkit.bench.runner import Station
from labkit.bench.sweep import Outline, outline_of
from labkit.errors import InputError, one_line
from labkit.results import environment
from labkit.results.cases import Case, case_id
from labkit.results.result_rows import Row
from labkit.results.store import run_index

_MOST_LOSSES = 3  # a case that takes down so many workers is their cause
_POLL_S = 1.0
_NOTICE_S, _PATIENCE_S = 30, 600  # without any worker

Slot = tuple[str, int]  # a node's id, and the number of a device on it


class _Worker:
    """In Ray's process, which sees only its own GPU."""

    def load(self, recipe: Callable[[], Definition]) -> Outline | str:
        ray_cluster.restore_home()
        try:
            self._station = Station(recipe())
        except Exception as error:
            return one_line(error)
        gc.freeze()
        return outline_of(self._station.suite)

    def measure(self, case: Case, run: str, failure: str) -> tuple[list[Row], bool]:
        """Also says whether the device still works."""
        station = self._station
        if failure:
            outcome = {"status": "error", "reason": failure}
            rows = station.rows_of(dict.fromkeys(station.suite.variants, outcome), case, run)
        else:
            rows = station.rows(case, run)
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("HIP_VISIBLE_DEVICES")
        on_gpu = gpu and station.suite._device.type == "cuda"
        station.environment["worker"] = platform.node() + f" GPU {gpu}" * bool(on_gpu)
        return rows, not devices.fault(station.suite._device)

    def extended(self, table: pd.DataFrame) -> pd.DataFrame:
        return self._station.suite._extended(table)


@dataclass
class _Post:
    actor: Any
    answer: Any  # Ray's reference to what it is working on, or None while it is idle
    outline: Outline | None = None  # once it is ready. A GPU that others hold takes no case.
    case: Case | None = None
    run: str = ""


class Fleet:
    """`recipe` builds the suite on each worker, so that it picks that worker's device."""

    place = "ray"

    def __init__(
        self,
        ray: Any,
        recipe: Callable[[], Definition],
        folder: Path | None,
        say: Callable[[str], None],
    ) -> None:
        self._ray, self._recipe, self.folder, self._say = ray, recipe, folder, say
        self._actor_class = ray.remote(_Worker)
        self._posts: dict[Slot, _Post] = {}
        self._failed_starts = Counter[Slot]()
        self._problem = "the cluster has no free device"
        self._on_gpu = any(node["Resources"].get("GPU") for node in self._nodes())
        self._commit = environment.commit(folder)  # a worker has the files, but no repository
        self._expected: Outline | None = None
        self._staffed_at_s, self._noticed = time.monotonic(), False
        while not self._ready():
            self._poll()
        self._expected = self._ready()[0].outline
        assert self._expected is not None
        self.outline = self._expected
        if self._on_gpu and not self.outline.on_gpu:  # a node's GPUs would share its one CPU
            self._on_gpu = False
            for slot in list(self._posts):
                self._dismiss(slot)

    def measure(self, cases: Sequence[Case], run: str) -> Iterator[list[Row]]:
        waiting, losses = deque(cases), Counter[str]()
        while waiting or any(post.case is not None for post in self._posts.values()):
            for post in self._ready():
                if waiting and post.answer is None:
                    post.case = waiting.popleft()
                    post.run = post.run or run_index.part_of(run[: run_index.ID_CHARS])
                    failure = (
                        f"{_MOST_LOSSES} workers died on this case; --isolate finds the variant"
                    )
                    failure *= losses[case_id(post.case)] >= _MOST_LOSSES
                    post.answer = post.actor.measure.remote(post.case, post.run, failure)
            for case, rows in self._poll():
                if rows is None:
                    losses[case_id(case)] += 1
                    waiting.appendleft(case)
                    self._say(f"Lost a worker. Trying {case_id(case)} again.")
                else:
                    yield [row | {"environment": row["environment"] | self._commit} for row in rows]

    def extended(self, table: pd.DataFrame) -> pd.DataFrame:
        for post in self._ready():
            if post.outline is not None and post.outline.device == table["device"].iloc[0]:
                with contextlib.suppress(self._ray.exceptions.RayError):
                    return self._ray.get(post.actor.extended.remote(table))
        return table

    def _ready(self) -> list[_Post]:
        return [post for post in self._posts.values() if post.outline is not None]

    def _nodes(self) -> list[dict[str, Any]]:
        return [node for node in self._ray.nodes() if node["Alive"]]

    def _poll(self) -> list[tuple[Case, list[Row] | None]]:
        """The cases that have ended. One whose worker was lost has no rows."""
        self._staff()
        slots = {post.answer: slot for slot, post in self._posts.items() if post.answer is not None}
        if not slots:
            time.sleep(_POLL_S)
            return []
        ended: list[tuple[Case, list[Row] | None]] = []
        for answer in self._ray.wait(list(slots), timeout=_POLL_S)[0]:
            post = self._posts[slot := slots[answer]]
            try:
                result = self._ray.get(answer)
            except self._ray.exceptions.RayError as error:
                result = one_line(getattr(error, "cause", None) or error)
            case, post.answer, post.case = post.case, None, None
            if case is None:
                self._admit(slot, result)
                continue
            rows, is_usable = (None, False) if isinstance(result, str) else result
            ended.append((case, rows))
            if not is_usable:
                self._dismiss(slot)
        return ended

    def _admit(self, slot: Slot, outline: Outline | str) -> None:
        if not isinstance(outline, str) and self._expected is not None:
            sides = outline, self._expected
            if len({(each.name, tuple(each.code_hashes), each.on_gpu) for each in sides}) > 1:
                outline = "it built another suite than the first worker did"
        if isinstance(outline, str):
            self._problem = outline
            self._failed_starts[slot] += 1
            self._dismiss(slot)
            if self._failed_starts[slot] == _MOST_LOSSES and self._ready():
                self._say(f"Going on without a worker that does not start: {outline}")
        else:
            self._posts[slot].outline = outline
            self._failed_starts[slot] = 0

    def _staff(self) -> None:
        """Again and again, so that a node which joins gets work."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for node in self._nodes():
            cpus, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            # On a CPU the whole node is the device.
            count = gpus if self._on_gpu else min(cpus, 1)
            needs = {"num_gpus": 1, "num_cpus": min(1, cpus // max(gpus, 1))}
            for slot in ((node["NodeID"], number) for number in range(count)):
                if slot not in self._posts and self._failed_starts[slot] < _MOST_LOSSES:
                    actor = self._actor_class.options(
                        **(needs if self._on_gpu else {"num_cpus": cpus}),
                        scheduling_strategy=NodeAffinitySchedulingStrategy(slot[0], soft=False),
                    ).remote()
                    self._posts[slot] = _Post(actor, actor.load.remote(self._recipe))
        if self._ready():
            self._staffed_at_s, self._noticed = time.monotonic(), False
        idle_s = time.monotonic() - self._staffed_at_s
        is_hopeless = not self._posts and _MOST_LOSSES in self._failed_starts.values()
        if is_hopeless or idle_s > _PATIENCE_S:
            raise InputError(f"no worker could start: {self._problem}")
        if idle_s > _NOTICE_S and not self._noticed:
            self._noticed = True
            self._say(f"Waiting for a free device, for up to {_PATIENCE_S // 60} minutes.")

    def _dismiss(self, slot: Slot) -> None:
        self._ray.kill(self._posts.pop(slot).actor)
