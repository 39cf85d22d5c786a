// Lets a block of mma_gemm.cu find its own tokens, so that a small batch needs no sort and no copy of x.
//
// A pair is a token and one of its slots. The grid has a row of blocks for each pair. Of the pairs that name one
// expert, the first takes eight, the ninth takes the next eight, and the blocks of all others end at once.
#pragma once
#include "layout.cuh"

constexpr int MOST_PAIRS = 256, BLOCK_PAIRS = 8;  // so that a block's pairs fit in the bytes of a u64

struct PairBlock {
  int expert, tokens;
  u64 pairs;

  int pair_at(int token) const { return pairs >> 8 * token & 255; }
};

// Past the L1, as in `Problem::block_at`. A pair past the end names no expert.
inline int expert_of(const Problem& p, int pair) {
  int expert = -1;
  if (pair < p.tokens) asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(expert) : "l"(p.expert_ids + pair) : "memory");
  return expert;
}

// Every warp finds the same block, whose `tokens` is 0 if it has no work. All lanes must call it.
inline PairBlock find_pairs(const Problem& p, int own_pair, int lane) {
  int experts[MOST_PAIRS / 32];
#pragma unroll
  for (int i = 0; i < MOST_PAIRS / 32; i++) experts[i] = expert_of(p, i * 32 + lane);
  PairBlock block = {expert_of(p, own_pair), 0, 0};
  if (block.expert < 0 || i64(block.expert) * p.row_tiles >= p.stored_tiles) return {};
  u32 matches = 0;
#pragma unroll
  for (int i = 0; i < MOST_PAIRS / 32; i++) matches |= (experts[i] == block.expert) << i;
  int earlier = 0;
  // Rolled up, since a block runs this once and would wait for each new line of code.
#pragma unroll 1
  for (int first = 0; first < p.tokens; first += 32, matches >>= 1)
#pragma unroll 1
    for (u32 alike = __ballot_sync(~0u, matches & 1); alike; alike &= alike - 1) {
      const int pair = first + __ffs(alike) - 1;
      if (pair < own_pair) earlier++;
      else if (block.tokens < BLOCK_PAIRS) block.pairs |= u64(pair) << 8 * block.tokens++;
    }
  return earlier % BLOCK_PAIRS ? PairBlock{} : block;
}
