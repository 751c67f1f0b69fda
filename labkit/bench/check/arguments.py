"""A case's arguments, which every variant must meet as `inputs` made them."""

import contextlib
import copy
import functools
import hashlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit import devices
from labkit.bench.check.poison import poisoned
from labkit.bench.check.state import Memory, State
from labkit.bench.check.walk import Node, keeps_state, shared_tensor, walk
from labkit.bench.definition import Definition, Mixed
from labkit.bench.source.code_hash import captured
from labkit.bench.torch_settings import read_torch_settings
from labkit.bench.variants.defaults import with_defaults
from labkit.bench.variants.variant import Variant
from labkit.results.cases import Case

_DESCRIBED_CHARS = 160
_SAMPLED_BYTES = 4093  # of each tensor, for the digest
_SETUP_SEED = 2**11  # not that of any inputs or call
_MADE = "what setup gave"


class Arguments:
    """Its `state` also covers what the variants take from closures and globals and would share."""

    def __init__(self, suite: Definition, case: Case, after: "Arguments | None" = None) -> None:
        """Those that come `after` others are drawn from another seed."""
        self._case, self._device = case, suite._device
        with seeded(0 if after is None else suite._fresh_seed, suite._device):
            given = self._values = _spread(suite.inputs(**copy.deepcopy(case)))
        self._given = {f"argument {index}": value for index, value in enumerate(given.positional)}
        self._given |= {f"argument {name}": value for name, value in given.keywords.items()}
        self._backward, self.has_output = suite._backward, given.has_output
        tensors = [node for node in walk(self._given) if isinstance(node.value, Tensor)]
        # If `inputs` asks for no gradient at all, every floating-point argument gets one.
        asks = any(node.value.requires_grad for node in tensors)
        self._needs_help: bool = after._needs_help if after else suite._backward and not asks
        self._switched_on = _require_gradients(tensors) if self._needs_help else []
        self.state = State(self._given | _shared(suite))
        self._by_setup: dict[tuple[int, str], Arguments] = {}
        self._shared_memories = set(self.state.memories.values())  # with every variant
        self.is_loaded = False
        self.setup_changed_state = False

    def prepared(self, variant: Variant, *, anew: bool = False) -> "Arguments":
        """As the variant gets them. Its setup runs once, and settings that it cannot tell apart
        share the result. `anew` runs it again, on what the buffers hold now, and keeps nothing.
        """
        if variant.setup is None:
            return self
        given = with_defaults(variant.setup, self._values, [*self._case, *variant.tuned_names()])
        keywords = variant.setup_keywords(self._case, len(given.positional))
        setup = functools.partial(variant.setup, *given.positional, **keywords | given.keywords)
        if anew:
            return self._after(setup)
        if (key := (id(variant.setup), repr(keywords))) not in self._by_setup:
            self._by_setup[key] = self._after(setup)
        return self._by_setup[key]

    def _after(self, setup: Callable[[], Any]) -> "Arguments":
        self.state.restore()
        switches = read_torch_settings()
        with (
            seeded(_SETUP_SEED, self._device),
            poisoned(self._device),  # for buffers that it leaves empty
            torch.set_grad_enabled(self._backward or torch.is_grad_enabled()),
        ):
            made = setup()
        devices.synchronize_gpus()
        own = copy.copy(self)
        # Not `is_changed`: what torch.compile adds to a module stays there, and is no loss.
        is_written = bool(self.state.changed_memories()) or read_torch_settings() != switches
        own.setup_changed_state = self.state.restore() or is_written
        if made is not None:
            own._values = _spread(made)
        values = (*own._values.positional, *own._values.keywords.values())
        own.state = State({_MADE: values}, within=self.state)
        own._by_setup = {}
        return own

    def bind(self, variant: Variant) -> Callable[[], Any]:
        """Of arguments that are `prepared` for it."""
        given = with_defaults(variant.fn, self._values, variant.tuned_names())
        keywords = given.keywords | variant.fn_keywords(len(given.positional))
        call = functools.partial(variant.fn, *given.positional, **keywords)
        if not self._backward:
            return call
        values = (leaf.node.value for leaf in self.state.leaves.values())
        trained = [t for t in values if isinstance(t, Tensor) and t.is_leaf and t.requires_grad]
        return _WithBackward(call, trained)

    def is_given(self, node: Node) -> bool:
        return node.root in self._given

    def data_tensors(self) -> Iterator[tuple[str, Tensor, Memory]]:
        """The tensors of the arguments, other than a module's or an optimizer's, by name."""
        for node, _, tensor, _ in self.state.leaves.values():
            is_data = node.owner is None and self.is_given(node)
            if tensor is not None and is_data and (memory := self.state.memory_of(tensor)):
                yield node.name, tensor, memory

    def candidates_for_data(self) -> list[tuple[str, Tensor, Memory]]:
        """For the tensor that a setup must hand on, the likeliest first."""
        found, start = list(self.data_tensors()), self._values.data_at
        return found[start:] + found[:start]

    def data(self) -> list[Memory]:
        return list(dict.fromkeys(memory for _, _, memory in self.data_tensors()))

    def made_by_setup(self) -> Iterator[tuple[Tensor, Memory]]:
        for leaf in self.state.leaves.values():
            memory = None if leaf.tensor is None else self.state.memory_of(leaf.tensor)
            if leaf.tensor is not None and memory and memory not in self._shared_memories:
                yield leaf.tensor, memory

    def is_all_integers(self) -> bool:
        """With no object among them, which a variant may rightly prepare when it first meets it."""
        memories = self.state.memories.values()
        is_exact = not any(m.dtype.is_floating_point or m.dtype.is_complex for m in memories)
        return is_exact and bool(self.data()) and not self.hidden()

    def hidden(self) -> list[Node]:
        """The arguments that may hold data of their own, which labkit cannot see."""
        return [node for node in self.state.opaque if self.is_given(node)]

    @contextlib.contextmanager
    def loaded(self, contents: dict[Memory, Tensor]) -> Iterator[None]:
        """Other data in the same buffers."""
        earlier = {memory: memory.wanted for memory in contents}
        was_loaded, self.is_loaded = self.is_loaded, True
        try:
            self._load(contents)
            yield
        finally:
            self.is_loaded = was_loaded
            self._load(earlier)

    def _load(self, contents: dict[Memory, Tensor]) -> None:
        for memory, wanted in contents.items():
            memory.wanted = wanted
            memory.restore()
        # An honest cache watches versions. But a graph that `inputs` kept would refuse to run.
        if not self.hidden():
            for node, _, tensor, _ in self.state.leaves.values():
                is_loaded = tensor is not None and self.state.memory_of(tensor) in contents
                if is_loaded and isinstance(node.value, Tensor) and not node.value.is_inference():
                    torch.autograd.graph.increment_version(node.value)

    def close(self) -> None:
        """Some of it may outlast the case, as a notebook's model does."""
        self._by_setup.clear()
        self.state.restore()
        for tensor in self._switched_on:
            tensor.requires_grad_(False)

    def described(self) -> dict[str, str]:
        """The shapes and settings in words, and a digest of the data."""
        words, digest = [], hashlib.sha256()
        for node, is_gradient, tensor, value in self.state.leaves.values():
            # A module's own attributes come and go with PyTorch's versions.
            if (
                is_gradient
                or not self.is_given(node)
                or (tensor is None and node.owner is not None)
            ):
                continue
            words.append(_in_words(node.value, tensor, value))
            if tensor is not None and (memory := self.state.memory_of(tensor)):
                # An odd stride, so that it meets every byte of an element in turn.
                sample = memory.wanted[:: len(memory.wanted) // _SAMPLED_BYTES | 1]
                digest.update(sample.cpu().numpy().tobytes())
        text = ", ".join(words)
        if len(text) > _DESCRIBED_CHARS:
            whole = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
            text = f"{text[:_DESCRIBED_CHARS]}… ({whole})"
        return {"inputs": text, "data": digest.hexdigest()[:12]}


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The same random numbers on every rerun, without touching the user's own streams."""
    gpus = [device] if device.type == "cuda" else []
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _WithBackward:
    """A forward pass, and a backward pass from random gradients: ones would hide many faults."""

    def __init__(self, forward: Callable[[], Any], trained: list[Tensor]) -> None:
        self._forward, self._trained = forward, trained
        self._gradients: dict[tuple[object, ...], Tensor] = {}

    def __call__(self) -> Any:
        for tensor in self._trained:
            tensor.grad = None
        with torch.enable_grad():
            output = self._forward()
        parts = [output] if isinstance(output, Tensor) else [n.value for n in walk({"": output})]
        ends = [
            (part, self._gradient(place, part))
            for place, part in enumerate(part for part in parts if isinstance(part, Tensor))
            if part.requires_grad
        ]
        if ends:
            torch.autograd.backward([end for end, _ in ends], [grad for _, grad in ends])
        return output

    def _gradient(self, place: int, like: Tensor) -> Tensor:
        key = place, like.shape, like.dtype, like.device
        if key not in self._gradients:
            generator = torch.Generator(like.device).manual_seed(2**20 + place)
            drawn = torch.randn(
                like.shape, generator=generator, dtype=torch.float32, device=like.device
            )
            # Rounded, so that a variant in half precision gets the very same numbers.
            self._gradients[key] = torch.empty_like(like).copy_(drawn.bfloat16())
        return self._gradients[key]


def _spread(built: object) -> Mixed:
    """A tuple, a dict of keywords or one value, as the arguments of a call."""
    if isinstance(built, Mixed):
        return built
    if isinstance(built, dict):
        return Mixed((), built)
    return Mixed(built if isinstance(built, tuple) else (built,), {})


def _require_gradients(nodes: list[Node]) -> list[Tensor]:
    tensors = (node.value for node in nodes if node.owner is None and not node.value.requires_grad)
    return [t.requires_grad_() for t in tensors if t.is_floating_point() or t.is_complex()]


def _shared(suite: Definition) -> dict[str, object]:
    """All training state, and every tensor of the reference's. A variant's others are its own."""
    reference = suite._reference or suite.variants.get(suite.baseline)
    found: dict[int, tuple[str, object]] = {}
    for fn in (reference, *suite.variants.values()):
        for node in walk(captured(fn)):
            is_array = shared_tensor(node.value) is not None and node.owner is None
            is_trained = is_array and getattr(node.value, "requires_grad", False)
            if is_trained or (is_array and fn is reference) or keeps_state(node.value):
                found.setdefault(id(node.value), (node.name, node.value))
    roots: dict[str, object] = {}
    for name, value in found.values():
        roots[f"{name} ({len(roots)})" if name in roots else name] = value
    return roots


def _in_words(leaf: object, tensor: Tensor | None, value: object) -> str:
    if tensor is None:
        if isinstance(value, list | tuple | set | frozenset | bytes | bytearray) and len(value) > 8:
            return f"{type(value).__name__}[{len(value)}]"
        return repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)
    return (
        f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        + ("" if tensor.is_contiguous() else f" strides {list(tensor.stride())}")
        + f" on {tensor.device.type}"
        + (" with gradient" if getattr(leaf, "requires_grad", False) else "")
    )
