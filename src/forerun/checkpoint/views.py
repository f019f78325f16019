"""Tensors that are parts or rearrangements of stored ones. Nothing is read until their rows are."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.tensors import Tensor
from forerun.errors import ModelError


def rows_from(tensor: Tensor, first: int, rows: int) -> Tensor:
    shape = rows, *tensor.shape[1:]
    return replace(tensor, shape=shape, read=lambda start, stop: tensor.read(first + start, first + stop))


def split(tensor: Tensor, heights: Collection[int]) -> list[Tensor]:
    return [rows_from(tensor, end - rows, rows) for rows, end in zip(heights, accumulate(heights), strict=True)]


def mapped(tensor: Tensor, function: Callable[[NDArray[np.float32]], NDArray[Any]]) -> Tensor:
    def read(start: int, stop: int) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # its reader reports what is not finite
            return function(tensor.read(start, stop).astype(np.float32))

    return replace(tensor, read=read)


def by_columns(tensor: Tensor) -> Tensor:
    """A vector of all the values, column after column."""
    rows = math.prod(tensor.shape[:-1] or tensor.shape)
    return replace(
        tensor, shape=(math.prod(tensor.shape),), read=lambda start, stop: tensor.read(0, rows).T.ravel()[start:stop]
    )


def of_values(name: str, values: NDArray[np.float32]) -> Tensor:
    rows = values.reshape(-1, values.shape[-1]) if values.ndim > 2 else values
    return Tensor(name, "F32", values.shape, lambda start, stop: rows[start:stop])


def decoded(tensor: Tensor) -> Tensor:
    """A quantised matrix, as floats."""
    return replace(tensor, dtype="F32", read=tensor.floats)


def in_order(tensor: Tensor, rows: NDArray[np.integer]) -> Tensor:
    """These rows of a matrix. All of it is held from the first read to the last, as the rows are scattered."""
    whole = cache(lambda: tensor.read(0, tensor.shape[0]))

    def read(start: int, stop: int) -> NDArray[Any]:
        chosen: NDArray[Any] = whole()[rows[start:stop]]
        if stop == len(rows):
            whole.cache_clear()
        return chosen

    return replace(tensor, shape=(len(rows), *tensor.shape[1:]), read=read)


def as_row(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=(1, *tensor.shape), read=lambda start, stop: tensor.read(0, tensor.shape[0])[None])


def alternate_heads(tensor: Tensor, head_dim: int, first: int) -> Tensor:
    """The rows of every other head, from the first'th on."""

    def read(start: int, stop: int) -> NDArray[Any]:
        begin = start - start % head_dim
        pairs = tensor.read(2 * begin, 2 * (stop + -stop % head_dim))
        heads = pairs.reshape(-1, 2, head_dim, pairs.shape[1])[:, first]
        return heads.reshape(-1, pairs.shape[1])[start - begin : stop - begin]

    return replace(tensor, shape=(tensor.shape[0] // 2, *tensor.shape[1:]), read=read)


def deinterleaved(tensor: Tensor, head_dim: int) -> Tensor:
    """From rows for a RoPE that rotates neighbours together, to rows for one that pairs a head's two halves."""

    def read(start: int, stop: int) -> NDArray[Any]:
        first = start - start % head_dim
        heads = tensor.read(first, stop + -stop % head_dim)
        halves = heads.reshape(-1, head_dim // 2, 2, heads.shape[1]).swapaxes(1, 2)
        return halves.reshape(heads.shape)[start - first : stop - first]

    return replace(tensor, read=read)


def flat(tensor: Tensor, step: int = 1, first: int = 0) -> Tensor:
    """A vector of every step'th value, row after row."""
    rows = math.prod(tensor.shape[:-1] or tensor.shape)
    return replace(
        tensor,
        shape=(math.prod(tensor.shape) // step,),
        read=lambda start, stop: tensor.read(0, rows).ravel()[first::step][start:stop],
    )


def every_nth_row(stack: Tensor, step: int, first: int) -> Tensor:
    count, rows, columns = stack.shape
    return replace(
        stack,
        shape=(count, rows // step, columns) if rows % step == 0 else (),
        read=lambda start, stop: np.ascontiguousarray(stack.read(step * start, step * stop)[first::step]),
    )


def transposed(stack: Tensor) -> Tensor:
    """Each matrix of a stack. A read must stay within one of them."""
    if len(stack.shape) != 3:
        raise ModelError(f"the tensor {stack.name} has the shape {stack.shape}, but should be a stack of matrices")
    count, columns, rows = stack.shape

    def read(start: int, stop: int) -> NDArray[Any]:
        matrix, first = divmod(start, rows)
        return stack.read(matrix * columns, (matrix + 1) * columns)[:, first : first + stop - start].T

    return replace(stack, shape=(count, rows, columns), read=read)


def mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """In GGUF's form: each block follows its scale, and a byte's two codes lie half a block apart, not side by side."""
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16) or {blocks.dtype, scales.dtype} != {"U8"}:
        raise ModelError(f"the tensors {blocks.name} and {scales.name} are not the codes and scales of MXFP4 matrices")
    count, rows, in_row = scales.shape

    def read(start: int, stop: int) -> NDArray[Any]:
        codes = blocks.read(start * in_row, stop * in_row)
        joined = np.empty((len(codes), 17), np.uint8)
        joined[:, 0] = scales.read(start, stop).ravel()
        joined[:, 1::2] = codes[:, :8] & 0x0F | codes[:, 8:] << 4
        joined[:, 2::2] = codes[:, :8] >> 4 | codes[:, 8:] & 0xF0
        return joined.reshape(stop - start, -1)

    return Tensor(blocks.name, "MXFP4", (count, rows, 32 * in_row), read)
