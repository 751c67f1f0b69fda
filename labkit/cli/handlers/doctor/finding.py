"""What one check found."""

from typing import Literal, NamedTuple

# "limited" works, but more slowly or less exactly than it could. "broken" does not work.
Status = Literal["ok", "limited", "broken"]


class Finding(NamedTuple):
    check: str
    status: Status
    found: str
    advice: str = ""
