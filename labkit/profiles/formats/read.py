"""`labkit.read_profile`."""

from labkit import text_files
from labkit.errors import InputError
from labkit.gc_pause import in_bulk
from labkit.profiles.events.chrome import read_events
from labkit.profiles.formats import trace_events
from labkit.profiles.formats.folded import read_folded
from labkit.profiles.formats.speedscope import read_speedscope
from labkit.profiles.profile import Profile

_CUT_OFF = "The file is cut off. What came before the cut is shown."


def read_profile(path: text_files.PathLike) -> Profile:
    """Read a profile that labkit or another tool saved.

    Args:
        path: A PyTorch profiler trace, a Chrome trace, a speedscope file, or a file of folded
            stacks. The format is recognized from the content. The file may be gzipped, and may hold
            up to 1 GiB once unpacked.

    Returns:
        A `Profile`. Speedscope files and folded stacks hold only sums, so their profiles have a
        flame graph but no ops, timeline or memory.

    Raises:
        ValueError: If the file is missing, damaged or too large, or holds no calls.

    Example:
        >>> profile = labkit.read_profile("trace.json.gz")
        >>> profile.save("trace.html")
    """
    file = text_files.as_path(path)
    with text_files.reading(file, trace_events.MAX_BYTES) as text, in_bulk():
        cut_off, recording = text.cut_off, None
        if (
            trace_events.is_json(text.head) and file.suffix != ".folded"
        ):  # a frame may be named "[]"
            events = trace_events.Events(text.stream)
            recording, warnings = read_events(events)
            tree = recording.tree
            cut_off |= events.cut_off
            if "profiles" in events.speedscope and not tree.own:
                tree, recording = read_speedscope(events.speedscope), None
        else:
            tree, warnings = read_folded(text.stream)
        if not tree.own:
            cause = (
                "it is cut off before its first span" if cut_off else "it holds no calls to draw"
            )
            raise InputError(" ".join([f"{cause}.", *warnings]).removesuffix("."))
    return Profile(tree, file.name, [_CUT_OFF, *warnings] if cut_off else warnings, recording)
