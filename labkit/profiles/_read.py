"""`labkit.read_profile`."""

from labkit import _text
from labkit._bulk import in_bulk
from labkit._errors import InputError
from labkit.profiles import _events
from labkit.profiles._chrome import read_events
from labkit.profiles._folded import read_folded
from labkit.profiles._profile import Profile
from labkit.profiles._speedscope import read_speedscope

_CUT_OFF = "The file is cut off. What came before the cut is shown."


def read_profile(path: _text.PathLike) -> Profile:
    """Open a PyTorch, Chrome or speedscope file, or folded stacks: up to 1 GiB, gzipped or not."""
    file = _text.as_path(path)
    with _text.reading(file, _events.MAX_BYTES) as text, in_bulk():
        cut_off = text.cut_off
        if _events.is_json(text.head) and file.suffix != ".folded":  # a frame may be named "[]"
            events = _events.Events(text.stream)
            tree, warnings = read_events(events)
            cut_off |= events.cut_off
            if "profiles" in events.speedscope and not tree.own:
                tree = read_speedscope(events.speedscope)
        else:
            tree, warnings = read_folded(text.stream)
        if not tree.own:
            cause = (
                "it is cut off before its first span" if cut_off else "it holds no calls to draw"
            )
            raise InputError(" ".join([f"{cause}.", *warnings]).removesuffix("."))
    return Profile(tree, file.name, [_CUT_OFF] * cut_off + warnings)
