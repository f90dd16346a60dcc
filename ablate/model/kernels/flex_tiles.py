"""Tiles for FlexAttention that fit a card's shared memory.

torch chooses by the head's width alone, and its choice is too large for small cards, for wide heads, and for a
trained bias on any. `make rehearse` holds these sizes to what Triton then asks for.
"""

from typing import Any, NamedTuple

from ablate.model.kernels.base import Scoring

_HOPPER_BYTES, _AMPERE_BYTES = 227 * 1024, 99 * 1024  # for one thread block, on the smallest card of each
_SHARE_TO_FILL = 0.9


class _Tile(NamedTuple):
    held: int  # positions that stay in shared memory
    streamed: int  # positions that pass by at a time
    stages: int  # how many of those are loaded ahead


_FORWARD = [_Tile(*sizes) for sizes in [(128, 64, 3), (128, 64, 2), (64, 64, 2), (64, 32, 2), (32, 32, 1), (16, 16, 1)]]
_BACKWARD = [_Tile(*sizes) for sizes in [(64, 64, 2), (64, 32, 2), (32, 32, 1), (16, 16, 1)]]


def tiles_for(scoring: Scoring, item_bytes: int, shared_memory: int | None) -> dict[str, Any]:
    """FlexAttention's `kernel_options`, empty where torch's own tuned tiles fit."""
    if shared_memory is None:
        return {}
    widest_tuned = 0
    if shared_memory >= _HOPPER_BYTES:
        widest_tuned = 128
    elif shared_memory > _AMPERE_BYTES:
        widest_tuned = 64
    if item_bytes == 2 and scoring.bias != "any" and scoring.head_dim <= widest_tuned:
        return {}
    if shared_memory < _AMPERE_BYTES:
        item_bytes = 4  # before Ampere, Triton multiplies in fp32

    def largest(tiles: list[_Tile], held_matrices: int) -> _Tile:
        for tile in tiles:
            if _bytes(tile, held_matrices, scoring, item_bytes) <= _SHARE_TO_FILL * shared_memory:
                return tile
        return tiles[-1]

    # Without tensor cores, larger tiles only run out of registers.
    forward = largest(_FORWARD if item_bytes == 2 else _FORWARD[3:], held_matrices=1)
    backward = largest(_BACKWARD if item_bytes == 2 else _BACKWARD[-1:], held_matrices=2)
    return {
        "fwd_BLOCK_M": forward.held,
        "fwd_BLOCK_N": forward.streamed,
        "fwd_num_stages": forward.stages,
        "bwd_BLOCK_N1": backward.held,
        "bwd_BLOCK_M2": backward.held,
        "bwd_BLOCK_M1": backward.streamed,
        "bwd_BLOCK_N2": backward.streamed,
        "bwd_num_stages": backward.stages,
        "bwd_num_warps": 4,
    }


def _bytes(tile: _Tile, held_matrices: int, scoring: Scoring, item_bytes: int) -> int:
    width = 16
    while width < scoring.head_dim:  # the kernel pads a head to a power of two
        width *= 2
    vectors = held_matrices * tile.held + 2 * tile.stages * tile.streamed
    scores = tile.held * tile.streamed
    bias_bytes = 4 * scores * tile.stages if scoring.bias == "any" else 0
    return item_bytes * (width * vectors + scores) + bias_bytes
