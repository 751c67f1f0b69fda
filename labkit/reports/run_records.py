"""A scheduled run's dated folder, and the status.json in it."""

import contextlib
import dataclasses
import itertools
import json
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from labkit import text_files
from labkit.errors import InputError

PAGE, NOTEBOOK, LOG = "report.html", "notebook.ipynb", "log.txt"
UNFINISHED = ("waiting", "running")
_STATUS = "status.json"
_FORMAT = 1


@dataclass
class Record:
    folder: Path
    report: str
    started_at: str
    status: str = "waiting"  # running, ok, failed, timed out, interrupted or skipped
    reason: str = ""
    took_s: float = 0.0
    store: str = ""
    runs: list[str] = field(default_factory=list)  # in the store
    suites: list[str] = field(default_factory=list)
    results: int = 0
    failing: int = 0  # of those
    compared: int = 0  # with the last run
    regressions: list[list[str]] = field(default_factory=list)  # case, device, what happened

    def save(self) -> None:
        fields = {
            name: value for name, value in dataclasses.asdict(self).items() if name != "folder"
        }
        text_files.write(
            self.folder / _STATUS, [json.dumps({"format": _FORMAT, **fields}, indent=1)]
        )


def new_record(output: Path, report: str, slug: str) -> Record:
    now = datetime.now().astimezone()
    for number in itertools.count(1):
        suffix = f".{number}" if number > 1 else ""
        folder = output / f"{now:%Y-%m-%d}" / f"{now:%H%M%S}-{slug}{suffix}"
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
        except OSError as error:
            raise InputError(f"cannot write in {output}: {error.strerror}") from None
    return Record(folder, report, now.isoformat(timespec="milliseconds"))


def records(output: Path) -> list[Record]:
    """Newest first. One that cannot be read is passed over, so that it does not stop the index."""
    found = []
    for path in output.glob(f"*/*/{_STATUS}"):
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
            fields = dict(json.loads(path.read_bytes()))
            if fields.pop("format") == _FORMAT:
                record = Record(path.parent, **fields)
                found.append((datetime.fromisoformat(record.started_at).timestamp(), record))
    return [record for _, record in sorted(found, key=lambda pair: -pair[0])]
