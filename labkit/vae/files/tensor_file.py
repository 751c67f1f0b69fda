"""Users' files of tensors: safetensors, PyTorch's and NumPy's, told apart by their first bytes."""

import contextlib
import functools
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from labkit import text_files
from labkit.errors import InputError, one_line

_HEAD_BYTES = 64
_NOT_TENSORS = {
    b"version https://git-lfs": "it is a Git LFS pointer; `git lfs pull` fetches the file itself",
    b"<": "it is a web page, as a failed download leaves",
    b"\x1f\x8b": "it is gzipped; unpack it first",
    b"\x89png": "it is a PNG picture",
    b"gguf": "it is a GGUF file; labkit reads safetensors",
}
_CUT_OFF = "it is cut off or damaged"


class Entry(NamedTuple):
    """Nothing is read before `load`, so a checkpoint's other models cost nothing."""

    shape: tuple[int, ...]
    load: Callable[[], Tensor]  # may share the file's pages

    def floats(self, name: str) -> Tensor:
        """In fp32, and in memory of its own."""
        tensor = self.load()
        if not tensor.is_floating_point() or tensor.is_meta or tensor.layout != torch.strided:
            kind = "without data" if tensor.is_meta else tensor.dtype
            kind = kind if tensor.layout == torch.strided else "sparse"
            raise InputError(f"{name} is {kind}, and not plain floating-point numbers")
        return tensor.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[dict[str, Entry]]:
    """By name; a lone tensor's is empty. An InputError raised inside gets the file's name."""
    with text_files.opened(path) as file:
        head = file.read(_HEAD_BYTES)
        if head[8:9] == b"{":
            with _safetensors(path) as entries:
                yield entries
        elif head.startswith(b"\x93NUMPY"):
            yield {"": _numpy(path)}
        elif head.startswith((b"PK\x03\x04", b"\x80")):
            file.seek(0)
            yield _pickled(path, file, is_zip=head.startswith(b"PK"))
        else:
            start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
            causes = (cause for magic, cause in _NOT_TENSORS.items() if start.startswith(magic))
            other = "it is not a safetensors, PyTorch or NumPy file" if head else "it is empty"
            raise InputError(next(causes, _CUT_OFF if 0 < len(head) <= 8 else other))


def metadata(path: Path) -> dict[str, str]:
    """Empty unless it is a whole safetensors file."""
    import safetensors

    if not os.path.isfile(path):  # opening a pipe would wait for ever
        return {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


@contextlib.contextmanager
def _safetensors(path: Path) -> Iterator[dict[str, Entry]]:
    import safetensors

    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            names = file.keys()
            yield {
                name: Entry(
                    tuple(file.get_slice(name).get_shape()),
                    functools.partial(file.get_tensor, name),
                )
                for name in names
            }
    except safetensors.SafetensorError as error:
        raise InputError(f"{_CUT_OFF} ({one_line(error)})") from None


def _numpy(path: Path) -> Entry:
    import numpy as np

    try:
        array = np.lib.format.open_memmap(
            path, mode="r"
        )  # which checks the size, and never unpickles
    except Exception as error:  # its header is parsed as Python
        if "Python objects" in str(error):
            raise InputError("it holds pickled objects, and not numbers") from None
        raise InputError(f"{_CUT_OFF} ({one_line(error)})") from None
    if array.dtype.kind != "f":
        raise InputError(f"it holds {array.dtype}, and not floating-point numbers")
    return Entry(array.shape, lambda: torch.from_numpy(np.array(array, np.float32)))


def _pickled(path: Path, file: BinaryIO, *, is_zip: bool) -> dict[str, Entry]:
    try:
        if is_zip:
            _check_archive(path)
        with warnings.catch_warnings(action="ignore"):  # of pickle protocols, which then fail
            # Given a path, PyTorch would go by that ending. Given a file, it cannot map it.
            maps = is_zip and not path.name.endswith(".safetensors")
            content = torch.load(path if maps else file, "cpu", weights_only=True, mmap=maps)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = text_files.quoted(found[1]) if found else "more than tensors, or is damaged"
        raise InputError(
            f"its pickle holds {what}, and loading that could run code; save it as .safetensors"
        ) from None
    except Exception as error:  # a damaged pickle raises nearly anything
        raise InputError(f"{_CUT_OFF} ({one_line(error)})") from None
    if isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping):
        content = content["state_dict"]
    if isinstance(content, list | tuple) and len(content) == 1:
        (content,) = content
    if isinstance(content, Tensor):
        content = {"": content}
    if not isinstance(content, Mapping):
        raise InputError(f"it holds a {type(content).__name__}, and not a tensor or named tensors")
    return {
        str(name): Entry(tuple(value.shape), functools.partial(_same, value))
        for name, value in content.items()
        if isinstance(value, Tensor) and not value.is_nested
    }


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if not any(member.filename.endswith("data.pkl") for member in members):
        raise InputError("it is a zip archive, and not PyTorch's; unpack it first")
    # PyTorch never compresses, and would map the compressed bytes as if they were the numbers.
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise InputError("it is TorchScript, or an archive that was compressed after saving")


def _same(value: Any) -> Any:
    return value
