// How the wgmma kernel deals out its work.
//
// The output is cut into patches of a team's rows by TOKENS. Where there are many, each block has one team and loops
// over them. Where there are few, TEAMS teams in each of a cluster's SPLIT blocks share the steps of one patch.
#pragma once
#include "layout.cuh"

constexpr int WAYS = SPLIT * TEAMS, BLOCK_TILES = 4 * WARPGROUPS * TILES;
static_assert(!STACKED || WAYS == 1);

struct Patch {
  int first_tile, first_token, end_token;
  int stored_tile;  // the first tile, counting those of earlier experts
};

// One team's share of the work.
struct Schedule {
  static constexpr int BAND = 1024 / TOKENS;
  const Problem& p;
  int row_blocks, token_blocks, last_token_start, rank, way, first_step, end_step;

  Schedule(const Problem& p, int team)
      : p(p),
        row_blocks((p.row_tiles + BLOCK_TILES - 1) / BLOCK_TILES),
        token_blocks(STACKED ? p.block_at(0).blocks : (p.tokens + TOKENS - 1) / TOKENS),
        last_token_start(p.tokens - TOKENS),
        rank(blockIdx.x % SPLIT),
        way(rank * TEAMS + team),
        first_step(p.steps * way / WAYS),
        end_step(p.steps * (way + 1) / WAYS) {}

  // Patches go down bands of 1024 tokens, so that the blocks that run together share x and weights in the L2.
  Patch patch(int index) const {
    if (STACKED) {
      const TokenBlock block = p.block_at(index / row_blocks);
      const int tile = index % row_blocks * BLOCK_TILES;
      return {tile, block.first_token, block.first_token + block.tokens, block.expert * p.row_tiles + tile};
    }
    if (token_blocks == 1) return {index * BLOCK_TILES, 0, p.tokens, index * BLOCK_TILES};
    const int band = index / (BAND * row_blocks), within = index % (BAND * row_blocks);
    const int width = min(BAND, token_blocks - band * BAND);
    // The copy engine is slow on rows past the end of x, so the last patch steps back, and writes some of its
    // neighbour's outputs again with the same bits. Where there is only one, its box is as short as x.
    const int tile = within / width * BLOCK_TILES;
    return {tile, min((band * BAND + within % width) * TOKENS, last_token_start), p.tokens, tile};
  }

  template <typename Work>
  void for_each_patch(Work work) const {
    int index = blockIdx.x / SPLIT;
    if (STACKED && index >= row_blocks * token_blocks) return;
#pragma unroll 1
    do work(patch(index));
    while (WAYS == 1 && (index += gridDim.x) < row_blocks * token_blocks);
  }
};
