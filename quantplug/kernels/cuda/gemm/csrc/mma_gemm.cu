// The small-batch kernel, for SM80 and up. It is bound by the read of the weights.
//
// A block owns TILES row tiles and TOKENS tokens. Its WARPS take turns at the 128-column steps. Each has a private
// stage in shared memory, which refills while the warp works from registers, so the main loop has no block barrier.
// More stages are slower: x then queues behind the weights.
//
// The weights are the A operand of `mma`, so 8 tokens cost the arithmetic of one. Scales apply to each group's
// fp32 sum, not to the weights. Only FP4's apply to the weights, which stay exact.
//
// With GATHERED_STEPS, the one token is gathered here: a stage receives the sources in place of x.
//
// With BY_PAIR, a stack's block finds its tokens as pairs.cuh tells, y has a row for each pair, and an activation may
// follow. With GATED too, the block owns two runs of row tiles: one of the gate, and the same of the up projection.
#include "activations.cuh"
#include "dequantize.cuh"
#include "gather.cuh"
#include "mma.cuh"
#include "pairs.cuh"

constexpr int ROWS = TILES * TILE_ROWS, TOKEN_TILES = (TOKENS + 7) / 8;
constexpr int RUNS = GATED ? 2 : 1, RUN_TILES = TILES / RUNS, RUN_ROWS = ROWS / RUNS;
static_assert(TILES % RUNS == 0 && (!BY_PAIR || TOKENS == BLOCK_PAIRS));
// A code's bias comes off either each weight, or each sum by way of the group's sum of x. The latter is
// cheaper, but float16's bias is so large that the sums would lose bits.
constexpr bool CENTER = Activation::MANTISSA > 7;
constexpr bool NEEDS_X_SUMS = INTEGERS && (!CENTER || ZERO_POINT == FLOAT);

struct Stage {
  // Vector v of a token sits at v ^ token % 8, against bank conflicts. Padding the rows instead would put them
  // off the cache lines, which halves the speed of the copy.
  uint4 x[TOKENS][STEP_COLUMNS / 8];
  CodeTile codes[TILES];
  GroupTile groups[TILES];
};

struct alignas(128) WarpMemory {
  union {
    Stage stage;
    float sums[TOKENS][ROWS + 4];
  };
  Barrier filled;
};
static_assert(!GATHERED_STEPS || TOKENS == 1);
static_assert(WARPS * sizeof(WarpMemory) + (GATHERED_STEPS ? 256 * GATHERED_STEPS + 16 : 0) +
                  GLOBAL_SCALES * ROWS * sizeof(float) <= SHARED_BYTES,
              "tiles.py reserves too little shared memory");

// Fills one warp's stage. With BULK, the weights go by Hopper's copy engine.
struct Fetcher {
  const Problem& p;
  const TensorMap* fp8_codes;
  WarpMemory& memory;
  const PairBlock pairs;
  const int lane, tokens, first_row;
  int step;
  const CodeTile* codes;
  const GroupTile* groups;
  const Activation* x;
  int columns_left;
  u32 parity = 0;
  const u64 policy = cache_policy(STACKED || gridDim.y == 1);

  Fetcher(const Problem& p, const TensorMap* fp8_codes, WarpMemory& memory, int lane, int step, int first_tile,
          int first_token, int tokens, PairBlock pairs)
      : p(p), fp8_codes(fp8_codes), memory(memory), pairs(pairs), lane(lane), tokens(tokens),
        first_row(first_tile * TILE_ROWS), step(step),
        codes(p.tile_at(step, first_tile)),
        groups(p.groups + i64(step) * p.group_stride + first_tile),
        x(GATHERED_STEPS ? (const Activation*)p.sources : BY_PAIR ? p.x : p.x + (first_token + lane / 16) * p.x_stride),
        columns_left(GATHERED_STEPS ? GATHERED_STEPS * STEP_COLUMNS : p.columns) {
    skip_columns(step * STEP_COLUMNS + lane % 16 * 8);
#if BULK
    if (elect_one()) {
      memory.filled.init(1);
      fence_for_copy_engine();
    }
    __syncwarp();
#endif
  }

  void skip_columns(int count) { x += count, columns_left -= count; }

  void copy_run(int run) {
    CodeTile* to_codes = memory.stage.codes + run * RUN_TILES;
    GroupTile* to_groups = memory.stage.groups + run * RUN_TILES;
    const int skipped = run * (p.row_tiles / RUNS);
#if BULK
    if (FP8) fp8_codes->copy(to_codes, step * STEP_COLUMNS / 2, first_row + skipped * TILE_ROWS, memory.filled, policy);
    else copy_bulk(to_codes, codes + skipped, RUN_TILES * sizeof(CodeTile), memory.filled, policy);
    copy_bulk(to_groups, groups + skipped, RUN_TILES * sizeof(GroupTile), memory.filled, policy);
#else
#if FP8
    const u8* from = (const u8*)codes + (skipped * TILE_ROWS + lane / 8) * p.row_bytes() + lane % 8 * 16;
#pragma unroll
    for (int row = 0; row < RUN_ROWS; row += 4)
      copy_16(swizzled(shared_address(to_codes) + (row + lane / 8) * STEP_COLUMNS, lane % 8),
              from + row * p.row_bytes());
#else
    copy_together<RUN_TILES * sizeof(CodeTile), 32>(to_codes, codes + skipped, lane);
#endif
    copy_together<RUN_TILES * sizeof(GroupTile), 32>(to_groups, groups + skipped, lane);
#endif
  }

  void next_weights() {
    if (!BULK || elect_one()) {
      if (BULK) memory.filled.arrive_expecting(sizeof(Stage::codes) + sizeof(Stage::groups));
      copy_run(0);
      if (GATED) copy_run(1);
    }
    codes = FP8 ? (const CodeTile*)((const u8*)codes + WARPS * STEP_COLUMNS) : codes + WARPS * p.stored_tiles;
    groups += WARPS * p.group_stride;
    step += WARPS;
  }

  void next_x() {
    const u32 to = shared_address(&memory.stage.x[lane / 16][lane % 16 ^ lane / 16]);
#pragma unroll
    for (int token = 0; token < TOKENS; token += 2)
      if (token + lane / 16 < tokens) {
        const int row = BY_PAIR ? u32(pairs.pair_at(token + lane / 16)) / p.slots : token;
        copy_16_or_zeros((to ^ token % 8 * 16) + token * sizeof(Stage::x[0]), x + row * p.x_stride, columns_left > 0);
      }
    skip_columns(WARPS * STEP_COLUMNS);
  }

  Stage& wait() {
    wait_for_copies();
#if BULK
    memory.filled.wait(parity);
    parity ^= 1;
#endif
    __syncwarp();
    return memory.stage;
  }

  void refill() {
#if BULK
    // Without it, the copy engine overtakes reads of the stage that are still queued.
    fence_for_copy_engine();
#endif
    __syncwarp();
    next_weights();
    next_x();
  }
};

// One step of x as B operands, and its sum over each group.
struct XFragments {
  u32 b[TOKEN_TILES][2 * STEP_FRAGMENTS];
  float sums[STEP_GROUPS][TOKEN_TILES][4];

  void load(const Stage& stage, int lane, int tokens) {
#pragma unroll
    for (int m = 0; m < TOKEN_TILES; m++) {
      // Absent tokens repeat the last one; their results are dropped.
      const int token = min(m * 8 + lane % 8, tokens - 1);
      const u32 address = shared_address(&stage.x[token][lane / 8 ^ token % 8]);
#pragma unroll
      for (int i = 0; i < 2 * STEP_FRAGMENTS; i += 4) load_matrices(&b[m][i], (address ^ i % 8 * 16) + i / 8 * 128);
    }
  }

  void sum_group(int group) {
#pragma unroll
    for (int m = 0; m < TOKEN_TILES; m++) {
#pragma unroll
      for (int i = 0; i < 4; i++) sums[group][m][i] = 0;
#pragma unroll
      for (int f = 0; f < STEP_FRAGMENTS; f++) {
        const u32 left = group_of(f * 4) == group ? ONE_X2 : 0, right = group_of(f * 4 + 2) == group ? ONE_X2 : 0;
        if (fragment_meets_group(f, group)) mma(sums[group][m], {left, left, right, right}, &b[m][2 * f]);
      }
    }
  }
};

// A float zero-point is left to the sums.
inline u8 whole_zero(u8 zero) { return zero; }
template <typename Float>
inline u8 whole_zero(Float) {
  return MIDDLE_CODE;
}

#if E2M1
inline void accumulate_group(float (&total)[TOKEN_TILES][4], const LaneCodes& codes, const LaneGroup& scaling,
                             const XFragments& x, int group) {
  Dequantizer dequantizer;
  dequantizer.set(scaling);
#pragma unroll
  for (int f = 0; f < STEP_FRAGMENTS; f++) {
    if (!fragment_meets_group(f, group)) continue;
    u32 a[4];
#pragma unroll
    for (int i = 0; i < 4; i++) a[i] = group_of(f * 4 + i) == group ? dequantizer.weights_x2(codes, f * 4 + i) : 0;
#pragma unroll
    for (int m = 0; m < TOKEN_TILES; m++) mma(total[m], a, &x.b[m][2 * f]);
  }
}
#else
inline void accumulate_group(float (&total)[TOKEN_TILES][4], const LaneCodes& codes, const LaneGroup& scaling,
                             const XFragments& x, int group) {
  float excess[2] = {};  // of the A operand over `code - zero`
#if INTEGERS
  u32 centering[2];
#pragma unroll
  for (int row = 0; row < 2; row++) {
    centering[row] = centering_x2(whole_zero(scaling.zeros.row[row]), row);
    excess[row] = scaling.zero(row) + (CENTER ? -MIDDLE_CODE : code_bias(row));
  }
#endif
  float sum[TOKEN_TILES][4] = {};
#pragma unroll
  for (int f = 0; f < STEP_FRAGMENTS; f++) {
    if (!fragment_meets_group(f, group)) continue;
    u32 a[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
#if !INTEGERS
      a[i] = codes_x2(codes, f * 4 + i);
#else
      a[i] = biased_x2(codes, f * 4 + i);
      if (CENTER) a[i] = add_x2(a[i], centering[i % 2]);
#endif
      if (group_of(f * 4 + i) != group) a[i] = 0;
    }
#pragma unroll
    for (int m = 0; m < TOKEN_TILES; m++) mma(sum[m], a, &x.b[m][2 * f]);
  }
#pragma unroll
  for (int m = 0; m < TOKEN_TILES; m++)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (NEEDS_X_SUMS) sum[m][i] -= excess[i / 2] * x.sums[group][m][i];
      total[m][i] += scaling.scale(i / 2) * sum[m][i];
    }
}
#endif

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
#if FP8 && BULK
mma_gemm(const __grid_constant__ Problem p, const __grid_constant__ TensorMap map) {
  const TensorMap* fp8_codes = &map;
#else
mma_gemm(const __grid_constant__ Problem p) {
  const TensorMap* fp8_codes = nullptr;
#endif
  extern __shared__ WarpMemory warps[];
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // The last block steps back over its neighbour's rows, so that no copy needs a bound.
  const int first_tile = min(int(blockIdx.x) * RUN_TILES, p.row_tiles / RUNS - RUN_TILES);
#if BY_PAIR
  // The GEMM with the activation comes right after the router. It lets the other one start only once it has waited.
  if (p.activation >= 0) wait_for_previous_kernel();
  const PairBlock pairs = find_pairs(p, blockIdx.y, lane);
  const TokenBlock block = {pairs.expert, 0, pairs.tokens};
#else
  const PairBlock pairs = {};
  const int start = blockIdx.y * TOKENS;
  const TokenBlock block = STACKED ? p.block_at(blockIdx.y) : TokenBlock{0, start, min(TOKENS, p.tokens - start)};
#endif
  if (STACKED && block.tokens == 0) return wait_for_previous_kernel();  // the next one relies on that
  const int first_token = block.first_token, tokens = TOKENS == 1 ? 1 : block.tokens;
  const int stored_tile = block.expert * p.row_tiles + first_tile;
  Fetcher fetcher(p, fp8_codes, warps[warp], lane, warp, stored_tile, first_token, tokens, pairs);
  if (warp < p.steps) fetcher.next_weights();
#if GLOBAL_SCALES
  const float* global_scales = (const float*)((const u8*)warps + SHARED_BYTES) - ROWS;
  for (int row = threadIdx.x; row < ROWS; row += WARPS * 32) {
    const int skipped = GATED && row >= RUN_ROWS ? p.rows / RUNS - RUN_ROWS : 0;
    copy_4(shared_address(global_scales + row), p.global_scales + stored_tile * TILE_ROWS + skipped + row);
  }
#endif
  if (!GATHERED_STEPS) wait_for_previous_kernel();
  if (warp < p.steps) fetcher.next_x();
  uint4* staged_token = (uint4*)(warps + WARPS);
  if (GATHERED_STEPS) {
    wait_for_previous_kernel();
    stage_token(staged_token, (const uint4*)p.x, p.columns / 8);
  }

  float total[TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
  for (int step = warp; step < p.steps; step += WARPS) {
    const bool last = step + WARPS >= p.steps;
    // Late, so that the next kernel's first reads fill the gap that this one's end leaves on the memory bus.
    if (last) let_next_kernel_start();
    Stage& stage = fetcher.wait();
    if (GATHERED_STEPS) {
      uint2& four = ((uint2*)stage.x)[lane];
      four = {gather_x2(staged_token, four.x), gather_x2(staged_token, four.y)};
      __syncwarp();
    }
    XFragments x;
    x.load(stage, lane, tokens);
    LaneCodes codes[TILES];
    LaneGroup scaling[TILES][STEP_GROUPS];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      codes[tile] = stage.codes[tile].of_lane(lane);
#pragma unroll
      for (int group = 0; group < STEP_GROUPS; group++)
        scaling[tile][group] = stage.groups[tile].groups[group].of_lane(lane);
    }
    if (!last) fetcher.refill();
#pragma unroll
    for (int group = 0; group < STEP_GROUPS; group++) {
      if (NEEDS_X_SUMS) x.sum_group(group);
#pragma unroll
      for (int tile = 0; tile < TILES; tile++)
        accumulate_group(total[tile], codes[tile], scaling[tile][group], x, group);
    }
  }
  let_next_kernel_start();
  __syncwarp();

  // The warps' sums meet in a fixed order, so the same input gives the same bits.
#pragma unroll
  for (int tile = 0; tile < TILES; tile++)
#pragma unroll
    for (int m = 0; m < TOKEN_TILES; m++)
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int token = m * 8 + lane % 4 * 2 + i % 2;
        if (token < TOKENS) warps[warp].sums[token][tile * TILE_ROWS + i / 2 * 8 + lane / 4] = total[tile][m][i];
      }
  if (GLOBAL_SCALES) wait_for_copies();
  __syncthreads();
  const int y_width = p.rows / RUNS;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < tokens * RUN_ROWS; i += WARPS * 32) {
    const int token = i / RUN_ROWS, row = first_tile * TILE_ROWS + i % RUN_ROWS;
    if (row < blockIdx.x * RUN_ROWS || row >= y_width) continue;
    // Rounded before any activation, so that a token gets the same bits as when its batch is sorted.
    auto result_of = [&](int run) {
      const u32 place = run * RUN_ROWS + i % RUN_ROWS;
      float sum = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) sum += warps[w].sums[token][place];
#if E2M1
      sum *= SUM_SCALE;
#endif
#if GLOBAL_SCALES
      sum *= global_scales[place];
#endif
      if (p.bias) sum += to_float(p.bias[block.expert * p.rows + run * y_width + row]);
      return Activation{u16(splat_x2(sum))};
    };
    Activation result = result_of(0);
    if (BY_PAIR && p.activation >= 0)
      result.bits = u16(splat_x2(gated(to_float(result), to_float(result_of(RUNS - 1)), p.activation)));
    p.y[i64(BY_PAIR ? pairs.pair_at(token) : first_token + token) * y_width + row].bits = result.bits;
  }
}
