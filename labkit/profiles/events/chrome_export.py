"""A recording as a Chrome trace in Kineto's style, which Perfetto and `read_profile` open."""

import functools
import gzip
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from labkit import text_files
from labkit.profiles.events.chrome import INPUT_KEYS, WARNINGS_EVENT
from labkit.profiles.events.recording import (
    ANNOTATION,
    LAUNCH,
    NO_SPAN,
    OP,
    UNKNOWN,
    Recording,
    rows_of,
)

_GZIP_LEVEL = 6  # the default takes several times as long, for little less

_json = functools.partial(json.dumps, separators=(",", ":"))


def write_trace(path: Path, recording: Recording, warnings: Sequence[str]) -> None:
    """Gzipped, if the name ends in .gz."""
    opener: Any = open
    if path.suffix.lower() == ".gz":
        opener = functools.partial(gzip.open, compresslevel=_GZIP_LEVEL)
    with text_files.replacing(path) as partial, opener(partial, "wt", encoding="ascii") as file:
        first = {"ph": "M", "name": WARNINGS_EVENT, "pid": 0, "tid": 0}
        file.write('{"traceEvents":[\n' + _json(first | {"args": {"warnings": list(warnings)}}))
        file.writelines(f",\n{event}" for event in _events(recording))
        file.write("\n]}\n")


def _events(recording: Recording) -> Iterator[str]:
    """Written by hand, since json.dumps takes several times as long for each event."""
    places = []
    for number, lane in enumerate(recording.lanes, 1):
        is_number = lane.process.isascii() and lane.process.isdecimal() and len(lane.process) < 10
        pid = int(lane.process) if is_number else lane.process
        places.append(f'"pid":{_json(pid)},"tid":{number}')
        named = {"thread_name": lane.name}
        if lane.is_stream:
            named["process_name"] = f"GPU {lane.process}"
        for key, name in named.items():
            yield f'{{"ph":"M","name":"{key}",{places[-1]},"args":{{"name":{_json(name)}}}}}'
    yield from _spans(recording, places)
    for at_ns, size, allocated, reserved, kind, index, address, lane, _ in rows_of(
        recording.memory_events
    ):
        args = {"Bytes": int(size), "Device Type": kind, "Device Id": index}
        known = {"Addr": address, "Total Allocated": allocated, "Total Reserved": reserved}
        args |= {key: int(value) for key, value in known.items() if value != UNKNOWN}
        yield (
            f'{{"ph":"i","s":"t","cat":"cpu_instant_event","name":"[memory]",{places[lane]},'
            f'"ts":{at_ns / 1000},"args":{_json(args)}}}'
        )


def _spans(recording: Recording, places: list[str]) -> Iterator[str]:
    """The id by which a kernel knows its launch or its op is that span's row, counted from 1."""
    spans, quoted = recording.spans, functools.lru_cache(_json)
    is_launch = recording.in_categories(LAUNCH)
    inputs = [
        "".join(
            f',"{key}":{_json(value)}' for key, value in zip(INPUT_KEYS, detail[1:], strict=True)
        )
        if any(detail[1:])
        else ""
        for detail in recording.details
    ]
    for row, (start_ns, duration_ns, lane, node, parent, detail) in enumerate(rows_of(spans)):
        category, args = recording.details[detail].category, ""
        if recording.lanes[lane].is_stream:
            args = f'"stream":{lane + 1}'
            if parent != NO_SPAN:
                args += f',"{"correlation" if is_launch[parent] else "External id"}":{parent + 1}'
                # The arrow that Perfetto draws from the launch to the kernel.
                arrow, launch = f'"cat":"ac2g","name":"ac2g","id":{row}', spans[parent]
                at_us = launch["start_ns"] / 1000
                yield f'{{"ph":"s",{arrow},{places[launch["lane"]]},"ts":{at_us}}}'
                yield f'{{"ph":"f","bp":"e",{arrow},{places[lane]},"ts":{start_ns / 1000}}}'
        elif category == LAUNCH:
            args = f'"correlation":{row + 1}'
        elif category in (OP, ANNOTATION):
            args = f'"External id":{row + 1}{inputs[detail]}'
        yield (
            f'{{"ph":"X","cat":"{category}","name":{quoted(recording.tree.names[node])},'
            f'{places[lane]},"ts":{start_ns / 1000},"dur":{duration_ns / 1000},"args":{{{args}}}}}'
        )
