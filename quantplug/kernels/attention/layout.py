"""The bytes of a page, which holds the keys and the values of 16 tokens for one KV head.

A warp loads a page straight into the A operands of `mma.m16n8k16`, 16 bytes a lane and 512 bytes a load. With
`g = lane / 4` and `t = lane % 4`, and with lower channels in lower nibbles:

    struct Page {
      uint4 keys[HEAD_SIZE / 64][32];    // [tile of 64 channels][lane]
      uint4 values[HEAD_SIZE / 64][32];
      uint4 scales[8];                   // [g]
    };
    struct RecentPage { Page corrections; uint4 tags[8]; };

    keys    x, y: token g, channels 16t to 16t + 15 of the tile. z, w: the same for token g + 8.
    values  x: channels 8g to 8g + 3 of the tile, of token 2t in the low half and of token 2t + 1 in the high half.
            y: the same for channels 8g + 4 to 8g + 7. z, w: the same for tokens 2t + 8 and 2t + 9.
    scales  x: the key of token g, y: its value. z, w: the same for token g + 8. Each word is two bfloat16: the scale
            in the low half and the offset in the high half.
    tags    x: the ticket of the request that wrote token g, y: its position. z, w: the same for token g + 8.

No two tokens share a byte, so each is written with plain stores.
"""

import torch
from torch import Tensor

from quantplug.kernels.attention.rounding import Coded

PAGE_TOKENS = 16
HEAD_SIZES = (64, 128, 256, 512)
RECENT_PAGES = 2
"""How many pages at the end of a request have corrections. They hold its last 17 to 32 tokens."""

_TILE = 64
_PAIRS_BYTES = PAGE_TOKENS * 8  # the scales and the tags both have two words a token


def page_bytes(head_size: int) -> int:
    """Return the size of a `Page`."""
    return PAGE_TOKENS * head_size + _PAIRS_BYTES


def recent_page_bytes(head_size: int) -> int:
    """Return the size of a `RecentPage`."""
    return page_bytes(head_size) + _PAIRS_BYTES


def pack_pages(tokens: Coded) -> Tensor:
    """Return the pages `[..., page_bytes]` that hold vectors of the shape `[..., 16 tokens, key or value, size]`."""
    *pages, _, _, size = tokens.codes.shape
    keys, values = (tokens.codes[..., ::2] | tokens.codes[..., 1::2] << 4).unbind(-2)
    tiles = size // _TILE
    keys = torch.einsum("nhgitb->nigthb", keys.reshape(-1, 2, 8, tiles, 4, 8))
    values = torch.einsum("nhtoigwb->nigthwob", values.reshape(-1, 2, 4, 2, tiles, 8, 2, 2))
    parts = keys, values, _pack_pairs(tokens.scales.flatten(-2))
    return torch.cat([part.reshape(*pages, -1) for part in parts], -1)


def unpack_pages(pages: Tensor) -> Coded:
    """Undo `pack_pages`."""
    size = (pages.shape[-1] - _PAIRS_BYTES) // PAGE_TOKENS
    tiles = size // _TILE
    keys, values, scales = pages.split([8 * size, 8 * size, _PAIRS_BYTES], -1)
    keys = torch.einsum("nigthb->nhgitb", keys.reshape(-1, tiles, 8, 4, 2, 8))
    values = torch.einsum("nigthwob->nhtoigwb", values.reshape(-1, tiles, 8, 4, 2, 2, 2, 2))
    packed = torch.stack([part.reshape(*pages.shape[:-1], PAGE_TOKENS, size // 2) for part in (keys, values)], -2)
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return Coded(codes, _unpack_pairs(scales, torch.bfloat16).unflatten(-1, (2, 2)))


def pack_recent_pages(corrections: Coded, tags: Tensor) -> Tensor:
    """Return the recent pages that hold these corrections, and the int32 tags `[..., 16 tokens, 2]`."""
    return torch.cat([pack_pages(corrections), _pack_pairs(tags)], -1)


def unpack_recent_pages(pages: Tensor) -> tuple[Coded, Tensor]:
    """Undo `pack_recent_pages`."""
    return unpack_pages(pages[..., :-_PAIRS_BYTES]), _unpack_pairs(pages[..., -_PAIRS_BYTES:], torch.int32)


def _pack_pairs(rows: Tensor) -> Tensor:
    """Return the bytes of `[..., 16 tokens, 8 bytes]`, with token g + 8 right after token g."""
    return rows.unflatten(-2, (2, 8)).transpose(-2, -3).flatten(-3).view(torch.uint8)


def _unpack_pairs(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return raw.unflatten(-1, (8, 2, 8)).transpose(-2, -3).flatten(-3, -2).view(dtype)
