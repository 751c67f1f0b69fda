"""A case's stored profiles in one frame, with a tab for each and for each difference."""

from labkit.errors import InputError, one_line
from labkit.profiles import flame_page
from labkit.profiles.profile import Profile
from labkit.ui import markup
from labkit.ui.lab.board import Board, Entry

_NOTE = "One call under the profiler, which slows it. Trust the table above for times."


def flames(board: Board, entry: Entry) -> str:
    """Each variant, then the baseline against each, then each against its earlier profile."""
    now: dict[str, Profile] = {}
    earlier: dict[str, Profile] = {}
    for row in board.timed(entry):
        try:
            stored = board.store._last_profiles(row)
        except InputError as error:
            return markup.problem(one_line(error))
        if stored and stored[0]["result"] == row["id"]:
            now[row["variant"]] = stored[0]["profile"]
            if len(stored) > 1:
                earlier[row["variant"]] = stored[1]["profile"]
    if not now:
        return ""
    views = [profile._view(name) for name, profile in now.items()]
    if baseline := now.get(board.baseline):
        others = [name for name in now if name != board.baseline]
        views += [baseline.diff(now[name])._view((board.baseline, name)) for name in others]
    views += [old.diff(now[name])._view((f"earlier {name}", name)) for name, old in earlier.items()]
    return f'<div class="lk">{markup.muted(_NOTE)}</div>{flame_page.embedded(views)}'
