"""SHA-256 of tensors, JSON values and files. Stored formats hold these, so they never change."""

import hashlib
import json
import os

import numpy

from imkern.runtime.arrays import Array, as_dtype, as_numpy, drop_pages

_PIECE = 4 << 20  # bytes of a mapped file that are resident at once


def of_tensor(array: Array) -> str:
    """torch's name for the dtype, and the shape, followed by the checksum of the bytes."""
    dtype = as_dtype(array.dtype) if isinstance(array, numpy.ndarray) else None
    name = f"torch.{dtype.value}" if dtype else str(array.dtype)
    data, total = as_numpy(array).ravel().view(numpy.uint8), hashlib.sha256()
    for start in range(0, len(data), _PIECE):
        total.update(data[start : start + _PIECE].data)
        drop_pages(data)
    return f"{name}{list(array.shape)}{total.hexdigest()}"


def of_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def of_file(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
