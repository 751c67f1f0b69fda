"""Trials in a process of their own. A variant that takes it down costs its row, and no more."""

import contextlib
import faulthandler
import gc
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

from labkit import devices, processes
from labkit.bench.definition import INPUTS, OWN, REFERENCE, Definition, Step
from labkit.bench.isolation import serialize
from labkit.bench.trial import profile_trial, run_trial
from labkit.bench.variants.search import Tunings, setting_steps
from labkit.bench.variants.variant import Setting
from labkit.errors import InputError, one_line
from labkit.profiles.profile import Profile
from labkit.results.cases import Case, case_id
from labkit.results.result_rows import Row

_INSIDE = "LABKIT_ISOLATED"
_POLL_S = 0.1
_LEAST_OWN_TIMEOUT_S = 600  # importing, or measuring a roofline, is no variant's fault
_MARK_BYTES = 16  # the step under way, and how many have begun


class _Terms(NamedTuple):
    steps: list[Step]
    timeout_s: float


class _WorkerLost(Exception):
    def __init__(self, step: Step, reason: str) -> None:
        self.step, self.reason = step, reason


class CannotLoad(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot load the suite in isolation: {reason}")
        self.reason = reason


class Isolated:
    """The process starts with the first request, and again after each loss."""

    def __init__(self, pickled: bytes, like: Definition | None = None) -> None:
        """`like` gives the variants and the timeout. Without it, the first process does."""
        if os.environ.get(_INSIDE):
            raise InputError(
                "importing the suite runs it, and so would each isolated process: "
                "put that call under `if __name__ == '__main__':`"
            )
        self._pickled = pickled
        self._terms = None if like is None else _terms_of(like)
        self._worker: _Worker | None = None
        self._tunings: dict[str, Tunings] = {}  # by case id

    def run_trial(self, case: Case, between: Callable[[], None] = lambda: None) -> dict[str, Row]:
        """The others start over, since times from two processes did not alternate.

        A case is tuned only once: the turns of a commit are pooled, and must be of one setting.
        """
        tunings = self._tunings.get(case_id(case))
        lost: dict[Step, str] = {}
        while True:
            try:
                outcomes = self._ask(run_trial, between, case=case, lost=lost, tunings=tunings)
            except _WorkerLost as loss:
                lost[loss.step] = loss.reason
                if loss.step in (OWN, INPUTS):
                    what = "building the inputs failed: " if loss.step == INPUTS else ""
                    assert self._terms is not None
                    names = (step for step in self._terms.steps if isinstance(step, str))
                    reasons = {name: lost.get(name, what + loss.reason) for name in names}
                    return {
                        name: {"status": "error", "reason": text} for name, text in reasons.items()
                    }
            else:
                tuned = {name: row["tuning"] for name, row in outcomes.items() if row["n"]}
                self._tunings[case_id(case)] = tuned
                return outcomes

    def profile_trial(
        self, case: Case, settings: Mapping[str, Setting], between: Callable[[], None]
    ) -> dict[str, Profile | str]:
        outcomes: dict[str, Profile | str] = {}
        for name, setting in settings.items():
            try:
                outcomes |= self._ask(profile_trial, between, case=case, settings={name: setting})
            except _WorkerLost as loss:
                outcomes[name] = loss.reason
        return outcomes

    def ask(self, job: Callable[..., Any], **keywords: object) -> Any:
        """What `job(suite, begin=..., **keywords)` gives there. It must be importable."""
        try:
            return self._ask(job, lambda: None, **keywords)
        except _WorkerLost as loss:
            raise CannotLoad(loss.reason) from None

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _ask(self, job: Callable[..., Any], between: Callable[[], None], **keywords: object) -> Any:
        if self._worker is not None and self._worker.process.poll() is not None:
            self.close()
        try:
            if self._worker is None:
                self._worker = _Worker()
                try:
                    terms = self._worker.ask(self._pickled, between)
                except _WorkerLost as loss:
                    raise CannotLoad(loss.reason) from None
                self._worker.terms = self._terms = self._terms or terms
                if terms.steps != self._terms.steps:
                    raise CannotLoad("its variants changed during the run")
            return self._worker.ask((job, keywords), between)
        except BaseException:  # a loss, Stop or Ctrl-C
            self.close()
            raise


class _Worker:
    def __init__(self) -> None:
        self.terms = _Terms([OWN], _LEAST_OWN_TIMEOUT_S)  # until the suite is loaded
        self._pipe, far_end = Pipe()
        # In shared memory: a message for each round would wake this process beside the timing.
        with far_end, tempfile.TemporaryFile() as file:
            file.truncate(_MARK_BYTES)
            self._mark = _mark_in(file.fileno())
            handles = far_end.fileno(), file.fileno()
            self.process = processes.start(__name__, *handles, env={_INSIDE: "1"}, pass_fds=handles)

    def ask(self, request: object, between: Callable[[], None]) -> Any:
        try:
            self._pipe.send(request)
            self._wait(between)
            succeeded, answer = self._pipe.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(self.terms.timeout_s)
            status = self.process.returncode
            answer = (
                "it closed its pipe"
                if status is None
                else f"its process {processes.ending(status)}"
            )
            succeeded = False
        if not succeeded:
            raise _WorkerLost(self.terms.steps[self._mark[0]], answer)
        return answer

    def close(self) -> None:
        processes.kill(self.process)
        self._pipe.close()

    def _wait(self, between: Callable[[], None]) -> None:
        begun, since_s = self._mark[1], time.monotonic()
        while not self._pipe.poll(_POLL_S):
            between()
            if self.process.poll() is not None and not self._pipe.poll():
                raise EOFError  # a child of its own still holds the pipe open
            index, count = self._mark
            if count != begun:
                begun, since_s = count, time.monotonic()
            step, timeout_s = self.terms.steps[index], self.terms.timeout_s
            if step == OWN:
                timeout_s = max(timeout_s, _LEAST_OWN_TIMEOUT_S)
            if time.monotonic() - since_s > timeout_s:
                raise _WorkerLost(step, f"it timed out after {timeout_s:g} s")


def _terms_of(suite: Definition) -> _Terms:
    return _Terms(
        [OWN, INPUTS, REFERENCE, *suite.variants, *setting_steps(suite)], suite._timeout_s
    )


def _mark_in(handle: int) -> memoryview:
    return memoryview(mmap.mmap(handle, _MARK_BYTES)).cast("q")


def main(pipe_handle: str, mark_handle: str) -> None:
    """In the isolated process."""
    faulthandler.enable()  # a crash then prints the line that caused it
    pipe, mark = Connection(int(pipe_handle)), _mark_in(int(mark_handle))
    with _giving_up(pipe):
        suite = serialize.loads(pipe.recv())
        terms = _terms_of(suite)
        gc.freeze()
        pipe.send((True, terms))

        def begin(step: Step) -> None:
            # After a fault in a kernel every call fails, so the blame is with the step that ends.
            if fault := devices.fault(suite._device):
                raise _DeviceBroken(f"it left the GPU unusable: {fault}")
            mark[1] += 1
            mark[0] = terms.steps.index(step)

        while True:
            job, keywords = pipe.recv()
            answer = job(suite, begin=begin, **keywords)
            begin(OWN)
            sys.stdout.flush()
            pipe.send((True, answer))


class _DeviceBroken(BaseException):
    """Not an Exception, which the trial would record and go on."""


@contextlib.contextmanager
def _giving_up(pipe: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # such as a variant that calls exit()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            pipe.send((False, one_line(error)))
    os._exit(1)  # a broken driver may hang an orderly exit
