"""The container of a saved model: safetensors, with a JSON document, a version and a checksum."""

import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .. import limits

FORMAT = "deeptlf_kernels.model"
FORMAT_VERSION = 3


def write(path: str | os.PathLike[str], document: Any, tensors: Mapping[str, Tensor]) -> None:
    text = json.dumps(document)
    size = len(json.dumps(text))
    limits.check("the model", size, "bytes of labels and history", limits.MAX_DOCUMENT_BYTES)
    tensors = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model": text,
        "sha256": checksum(text, tensors),
    }
    data = safetensors.torch.save(tensors, metadata)
    limits.check("the model", len(data), "bytes", limits.MAX_FILE_BYTES)
    write_bytes(path, data)


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace `path` in one step, so that a failure leaves what was there."""
    final = Path(path).resolve()
    _sweep(final.parent)
    partial = final.with_name(f".deeptlf-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # where there are no locks, nothing is swept
                fcntl.flock(file, fcntl.LOCK_EX)
            if not partial.exists():  # another's sweep came before the lock
                return write_bytes(path, data)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            if final.is_file():
                partial.chmod(final.stat().st_mode)
            partial.replace(final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _sweep(folder: Path) -> None:
    """Remove what killed writers left. A living one holds the lock on its file."""
    for partial in folder.glob(".deeptlf-*.partial"):
        with suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


def read(path: str | os.PathLike[str]) -> tuple[int, Any, dict[str, Tensor]]:
    """The format's version, the document and the tensors."""
    name = os.fspath(path)
    Path(path).open("rb").close()  # for the usual errors on an absent file or a folder
    limits.check(name, os.path.getsize(path), "bytes", limits.MAX_FILE_BYTES)
    try:
        with safetensors.safe_open(name, framework="pt") as file:
            metadata = file.metadata() or {}
            version = _version(name, metadata)
            # Copies, because the file may be replaced while the model lives.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{name} is damaged, or is not a saved model: {error}") from None
    text = metadata.get("model", "")
    if metadata.get("sha256") != checksum(text, tensors):
        raise ValueError(f"{name} is damaged: its checksum does not match its contents")
    try:
        return version, json.loads(text), tensors
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is damaged: its description is not JSON: {error}") from None


def _version(name: str, metadata: Mapping[str, str]) -> int:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{name} is a safetensors file, but not a model saved by deeptlf_kernels")
    version = metadata.get("format_version", "")
    if not version.isdecimal() or len(version) > 9 or int(version) < 1:
        raise ValueError(f"{name} is damaged: its format version is {version[:20]!r}")
    require_known(name, int(version))
    return int(version)


def require_known(name: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format version {version}, which is newer than this release's "
            f"{FORMAT_VERSION}: upgrade deeptlf_kernels"
        )


def checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        kind = str(tensor.dtype).removeprefix("torch.")
        digest.update(f"{name} {kind} {','.join(map(str, tensor.shape))}\n".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
