"""Tasks spread over a Ray cluster: a worker for each device, and one task at a time for each."""

import contextlib
import gc
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from labkit import devices
from labkit.bench.fleet import ray_cluster
from labkit.errors import InputError, one_line

_MOST_LOSSES = 3  # a task that takes down so many workers is their cause
_POLL_S = 1.0
_NOTICE_S, _PATIENCE_S = 30, 600  # without any worker

Slot = tuple[str, int]  # a node's id, and the number of a device on it


class Worker(Protocol):
    """Built in Ray's process, which sees only its own GPU."""

    device: torch.device
    identity: object  # of what it loaded. All of a pool's workers must agree on it
    summary: Any  # what the command, which loads nothing itself, needs to know

    def do(self, task: Any) -> Any:
        """The task's result. If this raises, the worker is replaced and the task tried again."""

    def give_up(self, task: Any, reason: str) -> Any:
        """The result of a task that is not tried again."""


class _Greeting(NamedTuple):
    identity: object
    on_gpu: bool
    summary: Any


class _Actor:
    def start(self, build: Callable[[], Worker]) -> _Greeting | str:
        ray_cluster.restore_home()
        try:
            self._worker = worker = build()
        except Exception as error:
            return one_line(error)
        gc.freeze()
        return _Greeting(worker.identity, worker.device.type == "cuda", worker.summary)

    def call(self, method: str, *arguments: Any) -> tuple[Any, bool]:
        """Also says whether the device still works."""
        return getattr(self._worker, method)(*arguments), not devices.fault(self._worker.device)


@dataclass
class _Attempt:
    task: Any
    losses: int = 0


@dataclass
class _Post:
    actor: Any
    answer: Any  # Ray's reference to what it is working on, or None while it is idle
    is_ready: bool = False  # a GPU that others hold takes no task
    attempt: _Attempt | None = None


class WorkerPool:
    """`build` runs on each worker, so that it picks that worker's device. Waits for the first."""

    def __init__(self, ray: Any, build: Callable[[], Worker], say: Callable[[str], None]) -> None:
        self._ray, self._build, self._say = ray, build, say
        self._actor_class = ray.remote(_Actor)
        self._posts: dict[Slot, _Post] = {}
        self._failed_starts = Counter[Slot]()
        self._problem = "the cluster has no free device"
        self._on_gpu = any(node["Resources"].get("GPU") for node in self._nodes())
        self._first: _Greeting | None = None
        self._staffed_at_s, self._looked_at_s, self._noticed = time.monotonic(), -math.inf, False
        while self._first is None:
            self._poll()
        self.summary: Any = self._first.summary

    def map(self, tasks: Iterable[Any], name: Callable[[Any], str]) -> Iterator[tuple[Any, Any]]:
        """Each task with its result, once, in any order. A task is taken when a worker is free."""
        fresh, waiting = map(_Attempt, tasks), deque[_Attempt]()
        while True:
            for post in self._ready():
                if post.answer is None:
                    self._assign(post, waiting.popleft() if waiting else next(fresh, None))
            if not waiting and not any(post.attempt for post in self._posts.values()):
                if (attempt := next(fresh, None)) is None:
                    return
                waiting.append(attempt)
            for attempt, answer in self._poll():
                if isinstance(answer, str):
                    attempt.losses += 1
                    waiting.appendleft(attempt)
                    self._say(f"Lost a worker. Trying {name(attempt.task)} again.")
                else:
                    yield attempt.task, answer[0]

    def ask(self, method: str, *arguments: Any) -> Iterator[Any]:
        """What that method gives on one worker after another."""
        for post in self._ready():
            with contextlib.suppress(self._ray.exceptions.RayError):
                yield self._ray.get(post.actor.call.remote(method, *arguments))[0]

    def _assign(self, post: _Post, attempt: _Attempt | None) -> None:
        if attempt is None:
            return
        call: tuple[Any, ...] = "do", attempt.task
        if attempt.losses >= _MOST_LOSSES:
            call = "give_up", attempt.task, f"{_MOST_LOSSES} workers died"
        post.attempt, post.answer = attempt, post.actor.call.remote(*call)

    def _ready(self) -> list[_Post]:
        return [post for post in self._posts.values() if post.is_ready]

    def _nodes(self) -> list[dict[str, Any]]:
        return [node for node in self._ray.nodes() if node["Alive"]]

    def _poll(self) -> list[tuple[_Attempt, tuple[Any, bool] | str]]:
        """The attempts that have ended, with the actor's answer or with why it was lost."""
        if time.monotonic() - self._looked_at_s >= _POLL_S:  # a task may take only milliseconds
            self._staff()
        slots = {post.answer: slot for slot, post in self._posts.items() if post.answer is not None}
        if not slots:
            time.sleep(_POLL_S)
            return []
        ended = []
        for reference in self._ray.wait(list(slots), timeout=_POLL_S)[0]:
            post = self._posts[slot := slots[reference]]
            try:
                answer = self._ray.get(reference)
            except self._ray.exceptions.RayError as error:
                answer = one_line(getattr(error, "cause", None) or error)
            attempt, post.answer, post.attempt = post.attempt, None, None
            if attempt is None:
                self._admit(slot, answer)
                continue
            ended.append((attempt, answer))
            if isinstance(answer, str) or not answer[1]:
                self._dismiss(slot)
        return ended

    def _admit(self, slot: Slot, greeting: _Greeting | str) -> None:
        if not isinstance(greeting, str):
            first = self._first = self._first or greeting
            if (greeting.identity, greeting.on_gpu) != (first.identity, first.on_gpu):
                greeting = "it loaded something else than the first worker did"
        if isinstance(greeting, str):
            self._problem = greeting
            self._failed_starts[slot] += 1
            self._dismiss(slot)
            if self._failed_starts[slot] == _MOST_LOSSES and self._ready():
                self._say(f"Going on without a worker that does not start: {greeting}")
        elif self._on_gpu and not greeting.on_gpu:  # a node's GPUs would share its one CPU
            self._on_gpu = False
            for each in list(self._posts):
                self._dismiss(each)
        else:
            self._posts[slot].is_ready = True
            self._failed_starts[slot] = 0

    def _staff(self) -> None:
        """Again and again, so that a node which joins gets work."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._looked_at_s = time.monotonic()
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
                    self._posts[slot] = _Post(actor, actor.start.remote(self._build))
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
        self._looked_at_s = -math.inf
