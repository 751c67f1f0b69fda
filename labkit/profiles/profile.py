"""What `profile` and `read_profile` give, and the difference of two."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from labkit import text_files
from labkit.errors import InputError
from labkit.notices import LabkitWarning
from labkit.profiles import flame_page
from labkit.profiles.events.chrome_export import write_trace
from labkit.profiles.events.memory import Memory
from labkit.profiles.events.recording import ONLY_A_SUMMARY, Recording
from labkit.profiles.events.timeline import Timeline
from labkit.profiles.formats.folded import folded
from labkit.profiles.formats.speedscope import speedscope
from labkit.profiles.ops import OpCalls, op_calls, op_table
from labkit.profiles.tree import UNITS, Tree, rounded

if TYPE_CHECKING:
    import pandas as pd
    import torch

_PAGES, _FOLDED = (".html", ".htm"), (".folded", ".collapsed", ".txt")
_CHROME = (".json.gz", ".trace.gz", ".trace")
_NO_TIMES = (
    "folded stacks, speedscope's files and profiles stored by an earlier labkit have only sums"
)
_NO_OPS = "This profile has no ops. It ran none of PyTorch's, or its source does not record them."
_NO_SHAPES = "This trace has no shapes. Record it with torch.profiler.profile(record_shapes=True)."


class Source(NamedTuple):
    """What `labkit.profile` was given."""

    fn: Callable[[], object]
    device: "torch.device"


class Profile:
    """The result of `profile` and `read_profile`, which is a tree of calls with their costs.

    As the last line of a notebook cell, it shows a flame graph, a timeline and memory over time. A
    *weight* is the quantity that the costs are counted in, which sets the widths in the flame
    graph.

    Attributes:
        weights: The weights that this profile has, among "device" (GPU time), "host" (CPU time,
            summed over threads), "samples" (of a sampling profiler) and "bytes" (all allocations
            added up, which is not the peak).
        weight: The weight in use. It is the first of `weights`, unless `by` chose another.
        warnings: A list of sentences about anything odd in the trace, such as a cut-off file.
    """

    def __init__(
        self,
        tree: Tree,
        title: str,
        warnings: Sequence[str] = (),
        recording: Recording | None = None,
        source: Source | None = None,
    ) -> None:
        self._tree, self._title = tree, title
        self._recording, self._source = recording, source
        self.warnings = list(warnings)
        self.weights = tuple(name for name in UNITS if name in tree.own)
        self.weight = self.weights[0]

    @property
    def unit(self) -> str:
        """The unit of the weight in use, which is "us" (microseconds), "samples" or "bytes"."""
        return UNITS[self.weight]

    def by(self, weight: str) -> "Profile":
        """Return the same profile with its costs counted in another weight.

        Args:
            weight: One of `weights`, such as "host" or "bytes".

        Returns:
            A new `Profile`. This one is not changed.
        """
        if weight not in self.weights:
            raise InputError(
                f"this profile can be weighed by {' or '.join(self.weights)}, not {weight!r}"
            )
        other = copy.copy(self)
        other.weight, other._source = weight, self._source
        other.warnings = list(self.warnings)
        return other

    @property
    def total(self) -> float:
        """The cost of the whole profile, in `unit`."""
        return rounded(sum(self._tree.own[self.weight].values()))

    @property
    def frames(self) -> "pd.DataFrame":
        """A DataFrame with a row for each distinct name in the flame graph.

        The columns are `name`, `self` (the cost without the calls inside it) and `total` (the cost
        with them). Costs are in `unit`, and the largest `self` comes first.
        """
        import pandas as pd  # here, since `labkit flame` can do without it

        return pd.DataFrame(self._frames(), columns=["name", "self", "total"])

    @property
    def ops(self) -> "pd.DataFrame":
        """A DataFrame with a row for each PyTorch op and each combination of its inputs.

        The columns are `name`, the inputs' `shapes`, `dtypes` and `strides`, the number of `calls`,
        `self` (the cost without the ops inside it) and `total` (the cost with them). Costs are in
        `unit`, and the largest `self` comes first. In JupyterLab, each row has a button that opens
        a suite of that op.
        """
        if reason := self._why_no_shapes():
            warnings.warn(reason, LabkitWarning, stacklevel=2)
        from labkit.profiles.op_frame import OpFrame  # here, as pandas is

        return OpFrame.of(self.by(self.weight), op_table(self._calls, self.weight))

    @property
    def timeline(self) -> Timeline:
        """The `Timeline` of the host's threads and the GPU's streams, with their idle gaps.

        Raises:
            ValueError: If the profile holds only sums, as one read from folded stacks does.
        """
        if self._timeline is None:
            reason = _NO_TIMES if self._recording is None else "none of its events lasts any time"
            raise InputError(f"this profile has no timeline: {reason}")
        return self._timeline

    @property
    def memory(self) -> Memory:
        """A `Memory` view of the allocations over time, and of what was allocated at the peak.

        Raises:
            ValueError: If the profile recorded no allocations.
        """
        if self._memory is None:
            reason = "it recorded no allocation, which torch.profiler does with profile_memory=True"
            is_sums = self._recording is None and self._timeline is None
            raise InputError(f"this profile has no memory view: {_NO_TIMES if is_sums else reason}")
        return self._memory

    def suite(self, op: Any, variants: Any = None, **options: Any) -> Any:
        """Build a `Suite` that benchmarks one op at the shapes that it has in this profile.

        The suite has a case for each distinct call of the op. Its baseline is PyTorch's own op,
        under the name "pytorch". If the op takes values that a trace does not hold, such as
        indices, the profiled function is called once more to capture them.

        Args:
            op: A name from `ops`, such as "aten::linear". The prefix "aten::" may be left out.
            variants: A dict from names to your own implementations, each a function or a `Variant`.
                They take the op's arguments in the order of its schema. None measures only
                PyTorch's op.
            **options: Further arguments for `Suite`, which are `baseline`, `reference`,
                `tolerance`, `check`, `backward`, `work`, `metric`, `note`, `device`, `filler`,
                `cache`, `max_time_s`, `isolate` and `timeout_s`. By default, `device` is the device
                that was profiled. For a trace from a file, it is the GPU if there is one.

        Returns:
            A `Suite`. Its results have two more columns, from which `compare` estimates the gain
            for the whole model. `calls` is how often the model makes that call, and `model_share`
            is those calls' fraction of the profile's time.

        Raises:
            ValueError: If the profile has no such op or no shapes, or if none of the op's calls can
                be repeated.
        """
        # Imported by name, since a Suite is a layer above.
        return import_module("labkit.bench.op_suite.suite").of_profile(
            self, op, variants, **options
        )

    def diff(self, after: "Profile") -> "Difference":
        """Compare this profile with a later one.

        Args:
            after: The `Profile` of the changed code. It must have a weight in common with this one.

        Returns:
            A `Difference`, which a notebook shows as one flame graph of both profiles.
        """
        return Difference(self, after)

    def save(self, path: text_files.PathLike) -> None:
        """Write the profile to a file, in the format that the file's extension names.

        Args:
            path: The file to write. Its extension is one of these:

                - `.html` writes one page with all the views, which works offline.
                - `.json.gz` writes a Chrome trace, and `.trace` does so without gzip. Only this
                  format holds the whole profile.
                - `.json` writes speedscope's format, with the weight in use.
                - `.folded`, `.collapsed` and `.txt` write folded stacks, with the weight in use.

        Raises:
            ValueError: If the extension is unknown, or if it names a Chrome trace and the profile
                holds only sums.
        """
        file = text_files.as_path(path)
        check_ending(file)
        if file.name.lower().endswith(_CHROME):
            if self._recording is None:
                reason = _NO_TIMES if self._timeline is None else ONLY_A_SUMMARY
                raise InputError(f"this profile cannot be saved as a Chrome trace: {reason}")
            write_trace(file, self._recording, self.warnings)
        elif file.suffix.lower() in _PAGES:
            text_files.write(file, [flame_page.page(self._view(max_boxes=flame_page.MAX_BOXES))])
        elif file.suffix.lower() in _FOLDED:
            text_files.write(file, folded(self._tree, self.weight))
        else:
            text_files.write(file, [speedscope(self._tree, self.weight, self._title)])

    def __repr__(self) -> str:
        return f"<Profile {self._title!r}: {self.total} {self.unit}, by {self.weight}>"

    def _repr_html_(self) -> str:
        return flame_page.embedded([self._view(max_boxes=flame_page.MAX_BOXES)])

    def __getstate__(self) -> dict[str, Any]:
        """The function may not pickle, and would bring its whole model along."""
        return self.__dict__ | {"_source": None}

    @functools.cached_property
    def _calls(self) -> list[OpCalls]:
        return [] if self._recording is None else op_calls(self._recording)

    @functools.cached_property
    def _timeline(self) -> Timeline | None:
        if self._recording is None or not self._recording.spans["duration_ns"].any():
            return None
        return Timeline(self._title, self._recording)

    @functools.cached_property
    def _memory(self) -> Memory | None:
        if self._recording is None or not len(self._recording.memory_events):
            return None
        return Memory(self._title, self._recording)

    def _over_time(self, max_boxes: int) -> flame_page.OverTime:
        views = self._timeline, self._memory
        return flame_page.OverTime(*(view._data(max_boxes) if view else None for view in views))

    def _why_no_shapes(self) -> str:
        """Empty if it has them."""
        if not self._calls:
            return _NO_OPS
        return "" if any(each.shapes for each in self._calls) else _NO_SHAPES

    def _frames(self, limit: int | None = None) -> list[tuple[str, float, float]]:
        names, (own, total) = list(self._tree.numbers), self._tree.by_name(self.weight)
        order = np.lexsort((-total, -own))[: np.count_nonzero(total)][:limit].tolist()
        return [(names[i], rounded(own[i]), rounded(total[i])) for i in order]

    def _view(
        self, title: str | None = None, max_boxes: int = flame_page.MAX_BOXES_IN_TABS
    ) -> flame_page.View:
        sides = [(self._title if title is None else title, self._tree)]
        return flame_page.View(
            sides, self.weight, self.warnings, self._over_time(max_boxes).packed()
        )


class Difference:
    """The result of `Profile.diff`, which a notebook shows as one flame graph of both profiles.

    Frames that grew are red, and frames that shrank are blue.

    Attributes:
        unit: The unit of the costs, which is "us" (microseconds), "samples" or "bytes".
    """

    def __init__(self, before: Profile, after: Profile) -> None:
        if not isinstance(after, Profile):
            raise InputError(f"diff takes another profile, not {type(after).__name__}")
        both = [name for name in (before.weight, *before.weights) if name in after.weights]
        if not both:
            raise InputError(
                f"these profiles share no weight: one has {', '.join(before.weights)}, "
                f"and the other {', '.join(after.weights)}"
            )
        self._before, self._after = before.by(both[0]), after.by(both[0])
        self.unit = self._before.unit

    @property
    def frames(self) -> "pd.DataFrame":
        """A DataFrame with a row for each name in either profile, the largest change first.

        The columns are `name`, `self_before`, `total_before`, `self_after`, `total_after` and
        `change`, which is `self_after` minus `self_before`. Costs are in `unit`.
        """
        frames = self._before.frames.merge(
            self._after.frames, "outer", "name", suffixes=("_before", "_after")
        ).fillna(0)
        frames["change"] = frames["self_after"] - frames["self_before"]
        return frames.sort_values("change", key=abs, ascending=False, ignore_index=True)

    def save(self, path: text_files.PathLike) -> None:
        """Write the flame graph as a page that works offline.

        Args:
            path: The file to write, which must end in `.html`.
        """
        file = text_files.as_path(path)
        if file.suffix.lower() not in _PAGES:
            raise InputError(f"a difference is saved as an .html file, and {file} is not one")
        text_files.write(file, [flame_page.page(self._view())])

    def __repr__(self) -> str:
        return f"<Difference: {self._before.total} {self.unit} to {self._after.total}>"

    def _repr_html_(self) -> str:
        return flame_page.embedded([self._view()])

    def _view(self, titles: tuple[str, str] | None = None) -> flame_page.View:
        before, after = self._before, self._after
        titles = titles or (before._title, after._title)
        if titles[0] == titles[1]:
            titles = ("before", "after")
        warnings = list(dict.fromkeys(before.warnings + after.warnings))
        sides = [(titles[0], before._tree), (titles[1], after._tree)]
        return flame_page.View(sides, before.weight, warnings, {})


def check_ending(file: Path) -> None:
    is_known = file.suffix.lower() in (*_PAGES, *_FOLDED, ".json")
    if not is_known and not file.name.lower().endswith(_CHROME):
        raise InputError(
            "give a file that ends in .html, .json (speedscope), .json.gz (a Chrome trace) or "
            f".folded, not in {file.suffix!r}"
        )
