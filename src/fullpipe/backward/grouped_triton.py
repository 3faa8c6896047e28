"""Grouped matmuls in Triton, which read the groups' offsets on the device. Importing this module needs Triton.

A group is one expert's rows: those from the offset before its own, or from 0, up to its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_DEPTH = 32  # of a tile, along the dimension that is summed over


def multiply(input: Tensor, stack: Tensor, offs: Tensor, tile_rows: int) -> Tensor:
    """Returns each group's rows times its matrix of the stack. Rows after the last group are left uninitialized."""
    experts, depth, width = stack.shape
    input, output = input.contiguous(), input.new_empty(len(input), width)
    tile_columns = _tile_columns(input)
    # Each group's last tile may be part empty, so this many suffice however the rows are divided.
    tiles = (len(input) // tile_rows + min(experts, len(input))) * triton.cdiv(width, tile_columns)
    if tiles:
        sizes = depth, width, triton.next_power_of_2(max(experts, 64)), tile_rows, tile_columns, _DEPTH
        _multiply[(tiles,)](input, stack, output, offs, experts, *stack.stride(), *sizes, _precision())
    return output


def accumulate(total: Tensor, left: Tensor, right: Tensor, offs: Tensor) -> None:
    """Adds each group's `left.T @ right` to its matrix of the contiguous `total`, straight from the fp32 sums."""
    experts, height, width = total.shape
    tile = _tile_columns(left)
    grid = triton.cdiv(height, tile) * triton.cdiv(width, tile), experts
    _accumulate[grid](total, left.contiguous(), right.contiguous(), offs, height, width, tile, _DEPTH, _precision())


def _tile_columns(operand: Tensor) -> int:
    return 128 if operand.itemsize == 2 else 64  # three stages of either fit any card's shared memory


def _precision() -> str:
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@triton.jit(do_not_specialize=["experts"])
def _multiply(
    input,
    stack,
    output,
    offs,
    experts,
    expert_stride,
    depth_stride,
    width_stride,
    depth: tl.constexpr,
    width: tl.constexpr,
    max_experts: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
    precision: tl.constexpr,
):
    # Neighbouring programs take the same rows, and then the same expert, so both operands are reused from the cache.
    column_tiles = (width + tile_columns - 1) // tile_columns
    row_tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    groups = tl.arange(0, max_experts)
    ends = tl.load(offs + groups, groups < experts, 0)
    starts = tl.load(offs + groups - 1, (groups > 0) & (groups < experts), 0)
    tiles = (ends - starts + tile_rows - 1) // tile_rows
    tile_ends = tl.cumsum(tiles, 0)
    expert = tl.sum((tile_ends <= row_tile).to(tl.int32), 0)
    if expert < experts:
        first_rows = starts + (row_tile - (tile_ends - tiles)) * tile_rows
        rows = tl.sum(tl.where(groups == expert, first_rows, 0), 0).to(tl.int64) + tl.arange(0, tile_rows)
        columns = column_tile * tile_columns + tl.arange(0, tile_columns)
        is_row, is_column = (rows < tl.load(offs + expert))[:, None], (columns < width)[None, :]
        steps = tl.arange(0, tile_depth)
        left = input + rows[:, None] * depth + steps[None, :]
        right = stack + expert.to(tl.int64) * expert_stride
        right += steps[:, None] * depth_stride + columns[None, :] * width_stride
        sums = tl.zeros((tile_rows, tile_columns), tl.float32)
        for done in range(0, depth, tile_depth):
            is_step = steps < depth - done
            a = tl.load(left, is_row & is_step[None, :], 0.0)
            b = tl.load(right, is_step[:, None] & is_column, 0.0)
            sums = tl.dot(a, b, sums, input_precision=precision)
            left += tile_depth
            right += tile_depth * depth_stride
        places = output + rows[:, None] * width + columns[None, :]
        tl.store(places, sums.to(output.dtype.element_ty), is_row & is_column)


@triton.jit
def _accumulate(
    total,
    left,
    right,
    offs,
    height: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    tile_depth: tl.constexpr,
    precision: tl.constexpr,
):
    expert = tl.program_id(1)
    start, end = tl.load(offs + expert - 1, expert > 0, 0), tl.load(offs + expert)
    if start < end:
        column_tiles = (width + tile - 1) // tile
        rows = tl.program_id(0) // column_tiles * tile + tl.arange(0, tile)
        columns = tl.program_id(0) % column_tiles * tile + tl.arange(0, tile)
        is_row, is_column = (rows < height)[:, None], (columns < width)[None, :]
        sums = tl.zeros((tile, tile), tl.float32)
        for first in range(start, end, tile_depth):
            tokens = (first + tl.arange(0, tile_depth)).to(tl.int64)
            a = tl.load(left + tokens[None, :] * height + rows[:, None], is_row & (tokens < end)[None, :], 0.0)
            b = tl.load(right + tokens[:, None] * width + columns[None, :], (tokens < end)[:, None] & is_column, 0.0)
            sums = tl.dot(a, b, sums, input_precision=precision)
        places = total + expert.to(tl.int64) * (height * width) + rows[:, None] * width + columns[None, :]
        sums += tl.load(places, is_row & is_column, 0.0).to(tl.float32)
        tl.store(places, sums.to(total.dtype.element_ty), is_row & is_column)
