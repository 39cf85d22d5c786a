// Lets a block of mma_gemm.cu find its own tokens, so that a small batch needs no sort.
//
// A pair is a token and one of its slots. There are at most 32, and the grid has a row of blocks for each. Of the
// pairs that name one expert, the first takes eight and the ninth the next eight. The others' blocks end at once.
#pragma once
#include "layout.cuh"

constexpr int BLOCK_PAIRS = 8;  // so that a block's pairs fit in the bytes of a u64

struct PairBlock {
  int expert, tokens;
  u64 pairs;

  int pair_at(int token) const { return pairs >> 8 * token & 255; }
};

// Every warp finds the same block, whose `tokens` is 0 if it has no work. All lanes must call it.
inline PairBlock find_pairs(const Problem& p, int own_pair, int lane) {
  const int lanes_expert = lane < p.tokens ? load_past_l1(p.expert_ids + lane) : -1;
  PairBlock block = {__shfl_sync(~0u, lanes_expert, own_pair), 0, 0};
  const u32 alike = __ballot_sync(~0u, lanes_expert == block.expert);
  const u32 from_own = alike >> own_pair << own_pair;
  const bool is_expert = block.expert >= 0 && i64(block.expert) * p.row_tiles < p.stored_tiles;
  if (!is_expert || __popc(alike ^ from_own) % BLOCK_PAIRS) return {};
#pragma unroll 1
  for (u32 left = from_own; left && block.tokens < BLOCK_PAIRS; left &= left - 1)
    block.pairs |= u64(__ffs(left) - 1) << 8 * block.tokens++;
  return block;
}
