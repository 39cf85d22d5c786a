// The kernel for tens to hundreds of tokens, for SM80 and up. There, mma_gemm.cu is bound by the L2, since each of its
// warps reads x for itself.
//
// A block owns TOKENS tokens, and TILES row tiles for each of a team's WARPS. They share x, through a ring of DEPTH
// stages. The block's TEAMS take turns at the 128-column steps, and each has a ring and a barrier of its own.
//
// As in wgmma_gemm.cu, scales apply to the weights: sums for each group would take twice the registers.
#include "dequantize.cuh"
#include "mma.cuh"

constexpr int BLOCK_TILES = WARPS * TILES, ROWS = BLOCK_TILES * TILE_ROWS, TOKEN_TILES = TOKENS / 8;
constexpr int TEAM_THREADS = WARPS * 32;

struct alignas(128) Stage {
  uint4 x[TOKENS][STEP_COLUMNS / 8];  // vector v of a token sits at v ^ token % 8, against bank conflicts
  CodeTile codes[BLOCK_TILES];
  GroupTile groups[BLOCK_TILES];
};

union Shared {
  Stage rings[TEAMS][DEPTH];
  float sums[TEAMS][TOKENS][ROWS + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiles.py reserves too little shared memory");
static_assert(ROWS % 32 == 0 && TOKENS % (2 * WARPS) == 0);

// One thread's part in filling its team's stages.
struct Fetcher {
  const Problem& p;
  const u32 thread;
  const int first_tile, first_token, end_token;

  void weights(Stage& stage, int step) const {
#if FP8
    const u8* from = (const u8*)p.tile_at(step, first_tile) + thread / 8 * p.row_bytes() + thread % 8 * 16;
    const u32 to = swizzled(shared_address(stage.codes) + thread / 8 * STEP_COLUMNS, thread % 8);
#pragma unroll
    for (int row = 0; row < ROWS; row += TEAM_THREADS / 8) copy_16(to + row * STEP_COLUMNS, from + row * p.row_bytes());
#else
    copy_together<sizeof(stage.codes), TEAM_THREADS>(stage.codes, p.tile_at(step, first_tile), thread);
#endif
    const GroupTile* groups = p.groups + i64(step) * p.group_stride + first_tile;
    if (!FP8_BY_ROW) copy_together<sizeof(stage.groups), TEAM_THREADS>(stage.groups, groups, thread);
  }

  void x(Stage& stage, int step) const {
    const int column = step * STEP_COLUMNS + thread % 16 * 8;
    const Activation* from = p.x + (first_token + thread / 16) * p.x_stride + column;
    const u32 to = shared_address(&stage.x[thread / 16][thread % 16 ^ thread / 16 % 8]);
    const int tokens_left = column < p.columns ? end_token - first_token - int(thread / 16) : 0;
#pragma unroll
    for (int done = 0; done < TOKENS; done += TEAM_THREADS / 16, from += TEAM_THREADS / 16 * p.x_stride)
      copy_16_or_zeros((to ^ done % 8 * 16) + done * sizeof(Stage::x[0]), from, done < tokens_left);
  }
};

inline void accumulate_step(float (&total)[TILES][TOKEN_TILES][4], const Stage& stage, int warp, int lane) {
  LaneCodes codes[TILES];
  Dequantizer dequantizers[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) codes[tile] = stage.codes[warp * TILES + tile].of_lane(lane);
  const u32 x = shared_address(&stage.x[lane % 8][lane / 8 ^ lane % 8]);
#pragma unroll
  for (int first = 0; first < STEP_FRAGMENTS; first += 2) {
    u32 a[2][TILES][4];
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
      const int f = i / TILES, tile = i % TILES;
      unpack_fragment(a[f][tile], first + f, codes[tile], stage.groups[warp * TILES + tile], lane, {},
                      dequantizers[tile]);
    }
#pragma unroll
    for (int m = 0; m < TOKEN_TILES; m++) {
      u32 b[4];
      load_matrices(b, (x ^ first % 4 * 32) + first / 4 * 128 + m * 8 * sizeof(Stage::x[0]));
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) mma(total[i % TILES][m], a[i / TILES][i % TILES], &b[i / TILES * 2]);
    }
  }
}

inline float row_scale(const Problem& p, int row) {
  return SUM_SCALE * (FP8_BY_ROW ? p.row_scales[row] : GLOBAL_SCALES ? p.global_scales[row] : 1);
}

extern "C" __global__ void __launch_bounds__(TEAMS * TEAM_THREADS, 1)
batch_mma_gemm(const __grid_constant__ Problem p) {
  extern __shared__ Shared shared[];
  const int lane = threadIdx.x % 32, block_warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int team = block_warp / WARPS, warp = block_warp % WARPS;
  // Blocks that read the same weights run side by side. The last one steps back over its neighbour's rows, so that no
  // copy needs a bound.
  const TokenBlock block = STACKED ? p.block_at(blockIdx.x) : TokenBlock{0, int(blockIdx.x) * TOKENS};
  if (STACKED && block.tokens == 0) return wait_for_previous_kernel();  // the next one relies on that
  const int first_token = block.first_token, end_token = STACKED ? first_token + block.tokens : p.tokens;
  const int skipped_tiles = block.expert * p.row_tiles;  // those of earlier experts
  const int first_tile = min(int(blockIdx.y) * BLOCK_TILES, p.row_tiles - BLOCK_TILES);
  const Fetcher fetcher{p, threadIdx.x % TEAM_THREADS, skipped_tiles + first_tile, first_token, end_token};
  Stage* ring = shared->rings[team];

#pragma unroll 1
  for (int slot = 0; slot < DEPTH - 1; slot++)
    if (team + slot * TEAMS < p.steps) fetcher.weights(ring[slot], team + slot * TEAMS);
  wait_for_previous_kernel();
#pragma unroll 1
  for (int slot = 0; slot < DEPTH - 1; slot++) {
    if (team + slot * TEAMS < p.steps) fetcher.x(ring[slot], team + slot * TEAMS);
    commit_copies();
  }

  float total[TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
  for (int step = team, slot = 0, free_slot = DEPTH - 1; step < p.steps; step += TEAMS) {
    wait_for_commits<DEPTH - 2>();
    sync_threads(1 + team, TEAM_THREADS);  // this step has arrived, and all warps are done with the last
    if (const int ahead = step + (DEPTH - 1) * TEAMS; ahead < p.steps) {
      fetcher.weights(ring[free_slot], ahead);
      fetcher.x(ring[free_slot], ahead);
    }
    commit_copies();
    accumulate_step(total, ring[slot], warp, lane);
    free_slot = slot, slot = slot == DEPTH - 1 ? 0 : slot + 1;
  }
  let_next_kernel_start();
  // racecheck reports false hazards unless all teams pass equally many barriers.
  if (team > (p.steps - 1) % TEAMS) sync_threads(1 + team, TEAM_THREADS);

  // The teams' sums meet in a fixed order, so the same input gives the same bits.
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < TILES; tile++)
#pragma unroll
    for (int i = 0; i < 4 * TOKEN_TILES; i++) {
      const int token = i / 4 * 8 + lane % 4 * 2 + i % 2;
      const int row = (warp * TILES + tile) * TILE_ROWS + i % 4 / 2 * 8 + lane / 4;
      shared->sums[team][token][row] = total[tile][i / 4][i % 4];
    }
  const int first_row = first_tile * TILE_ROWS + lane;
  float scales[ROWS / 32], biases[ROWS / 32];
#pragma unroll
  for (int i = 0; i < ROWS / 32; i++) {
    const int row = min(first_row + 32 * i, p.rows - 1);
    scales[i] = row_scale(p, skipped_tiles * TILE_ROWS + row);
    biases[i] = p.bias ? to_float(p.bias[block.expert * p.rows + row]) : 0;
  }
  __syncthreads();
#pragma unroll 1
  for (int token = block_warp; token < min(TOKENS, end_token - first_token); token += TEAMS * WARPS)
#pragma unroll
    for (int i = 0; i < ROWS / 32; i++) {
      float sum = 0;
#pragma unroll
      for (int t = 0; t < TEAMS; t++) sum += shared->sums[t][token][32 * i + lane];
      if (const int row = first_row + 32 * i; row >= blockIdx.y * ROWS && row < p.rows)
        p.y[i64(first_token + token) * p.rows + row].bits = u16(splat_x2(sum * scales[i] + biases[i]));
    }
}
