"""The disk cache of compiled code and autotuning results.

An entry is one file: the SHA-256 of its key and payload, then the pickled payload. Every key holds
a hash of blockdsl's own source, so an entry of another version is never found. The cache is
disposable: whatever cannot be read is rebuilt, and whatever cannot be written only costs time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any

MAX_BYTES = 512 << 20
_SHARDS = 256  # each folder keeps its own share of the limit, so a write never scans the rest
_SEAL_BYTES = hashlib.sha256().digest_size
_SUFFIXES = (".entry", ".partial")
_BASE_VARIABLE = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
_DEFAULT_BASE = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"


def directory() -> Path:
    """Return BLOCKDSL_CACHE_DIR, or else `blockdsl` in the user's cache folder."""
    base = os.environ.get(_BASE_VARIABLE) or _DEFAULT_BASE
    chosen = os.environ.get("BLOCKDSL_CACHE_DIR") or os.path.join(base, "blockdsl")
    return Path(os.path.expanduser(chosen))


@functools.cache
def version() -> bytes:
    """Return a hash of blockdsl's own source."""
    digest = hashlib.sha256(repr((sys.version_info[:2], sys.platform)).encode())
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.digest()


def _path(key: str) -> Path:
    name = hashlib.sha256(version() + key.encode(errors="backslashreplace")).hexdigest()
    return directory() / name[:2] / f"{name}.entry"


def _seal(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def load(key: str) -> Any:
    """Return what was stored under `key`, or None."""
    path = _path(key)
    try:
        data = path.read_bytes()
    except OSError:
        return None
    seal, payload = data[:_SEAL_BYTES], data[_SEAL_BYTES:]
    if seal != _seal(path, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used entries go first
    return pickle.loads(payload)


def store(key: str, value: Any) -> None:
    """Keep `value` under `key`. Readers see the whole entry or none of it."""
    path, payload = _path(key), pickle.dumps(value)
    partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.partial")
    try:
        for folder in (path.parent.parent, path.parent):  # whoever can write an entry can run code
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with open(partial, "wb", opener=functools.partial(os.open, mode=0o600)) as file:
            file.write(_seal(path, payload) + payload)
        partial.replace(path)
        _trim(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def _trim(newest: Path) -> None:
    """Keep the folder of `newest` within its share, by dropping the least recently used."""
    files = [(file.stat(), file) for file in newest.parent.iterdir() if file.suffix in _SUFFIXES]
    used = 0
    for status, file in sorted(files, key=lambda entry: -entry[0].st_mtime):
        used += status.st_size
        if used > MAX_BYTES // _SHARDS and file != newest:
            file.unlink(missing_ok=True)


def entries() -> list[Path]:
    """Return the cache's own files, and nothing else that shares its folder."""
    return [file for file in directory().glob("[0-9a-f][0-9a-f]/*") if file.suffix in _SUFFIXES]
