"""Which files are encoded, and where each one's latent goes."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from labkit.cli.handlers.encode import image_file, video_file
from labkit.cli.handlers.encode.origin import read_origin
from labkit.errors import InputError

_ENDING = ".latent"
_FILE_ENDINGS = (_ENDING, ".safetensors")
_SOURCE_ENDINGS = {*image_file.ENDINGS, *video_file.ENDINGS}


class Job(NamedTuple):
    source: Path
    target: Path


@dataclass
class Listing:
    jobs: list[Job] = field(default_factory=list)
    other_endings: Counter[str] = field(default_factory=Counter)  # of files such as captions
    unreadable: list[str] = field(default_factory=list)  # a line for each such folder


def of_file(source: Path, output: Path) -> Job:
    if not os.path.exists(source):
        raise InputError(f"there is no file or folder {source}")
    if os.path.isdir(output) or not (output.suffix or os.path.lexists(output)):
        return next(_named([source], output))
    if output.suffix.lower() not in _FILE_ENDINGS:
        raise InputError(f"the output is a .latent, a .safetensors or a folder, not {output.name}")
    return Job(source, output)


def of_folder(source: Path, output: Path) -> Listing:
    """Sub-folders are mirrored. Hidden files and folders are left out."""
    is_file = os.path.lexists(output) or output.suffix.lower() in _FILE_ENDINGS
    if is_file and not os.path.isdir(output):
        raise InputError(f"the output of a folder is a folder, and {output} is a file's name")
    listing = Listing()
    _add(listing, source, output, frozenset())
    if not listing.jobs:
        raise InputError(next(iter(listing.unreadable), f"{source} holds no image or video"))
    return listing


def _add(listing: Listing, folder: Path, output: Path, parents: frozenset[str]) -> None:
    if (real := os.path.realpath(folder)) in parents:  # a link back up
        return
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        listing.unreadable.append(f"cannot read {folder}: {error.strerror}")
        return
    sources, subfolders = [], []
    for path in paths:
        if os.path.isdir(path):
            subfolders.append(path)
        elif (ending := path.suffix.lower()) in _SOURCE_ENDINGS:
            sources.append(path)
        elif ending != _ENDING:
            listing.other_endings[ending] += 1
    listing.jobs += _named(sources, output)
    for path in subfolders:
        _add(listing, path, output / path.name, parents | {real})


def _named(sources: list[Path], output: Path) -> Iterator[Job]:
    """a.png gives a.latent, or a.png.latent beside a.jpg. A latent keeps the name that it has."""
    # Without letter case, which some file systems ignore.
    claims = Counter(name.casefold() for path in sources for name in (path.stem, path.name))
    for source in sources:
        short, full = (output / f"{name}{_ENDING}" for name in (source.stem, source.name))
        usual, other = (full, short) if claims[source.stem.casefold()] > 1 else (short, full)
        earlier = read_origin(other)
        yield Job(source, other if earlier and earlier.name == source.name else usual)
