"""The files that caches are saved to and loaded from."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

File: TypeAlias = str | os.PathLike[str] | IO[bytes]


def _stream(file: Any, method: str) -> Any:
    if not hasattr(file, method) or hasattr(file, "encoding"):
        raise TypeError(f"file has type {type(file).__name__}; it must be a path or a binary file")
    return file


@contextmanager
def writing(file: File) -> Iterator[Any]:
    """A path is written beside its place, and moved there once it is whole and on the disk."""
    if not isinstance(file, str | os.PathLike):
        yield _stream(file, "write")
        return
    path = Path(file).resolve()  # so that a link stays one
    if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
        with path.open("wb") as stream:
            yield stream
        return
    partial = path.with_name(f".kvattn-{secrets.token_hex(8)}.part")
    try:
        with partial.open("xb") as stream:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(file)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def reading(file: File) -> Iterator[tuple[Any, int]]:
    """Also gives how many bytes are left, or 0 if that is not known. Errors name a path."""
    if not isinstance(file, str | os.PathLike):
        yield _stream(file, "readinto"), 0
        return
    with Path(file).open("rb") as stream:
        try:
            yield stream, os.fstat(stream.fileno()).st_size if stream.seekable() else 0
        except ValueError as error:
            raise ValueError(f"cannot load {os.fspath(file)}: {error}") from None
