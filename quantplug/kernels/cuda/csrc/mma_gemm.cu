// The small-batch kernel, for SM80 and up. It is bound by the read of the weights.
//
// A block owns TILES row tiles and TOKENS tokens. Its WARPS take turns at the 128-column steps, each through a
// private ring of DEPTH buffers, so the main loop has no block barrier. The weights are the A operand of `mma`,
// so 8 tokens cost what one does. Scales apply to each group's fp32 sum, not to the weights.
#include "async.cuh"
#include "layout.cuh"

constexpr int ROWS = TILES * TILE_ROWS, TOKEN_TILES = (TOKENS + 7) / 8;
constexpr bool CENTER = SUBTRACT || Activation::MANTISSA > 7;
constexpr bool NEEDS_X_SUMS = !CENTER || ZERO_POINT == FLOAT;

struct WeightStage {
  CodeTile codes[TILES];
  GroupTile groups[TILES];
};

struct alignas(16) XStage {
  Activation x[TOKENS][STEP_COLUMNS + 8];  // padded against bank conflicts
};

struct WarpMemory {
  union {
    struct {
      WeightStage weights[DEPTH];
      XStage x[X_DEPTH];
    } ring;
    float sums[TOKENS][ROWS + 4];
  };
  alignas(16) u64 filled[DEPTH];
};
static_assert(WARPS * sizeof(WarpMemory) <= SHARED_BYTES, "tiles.py reserves too little shared memory");

inline void mma(float (&d)[4], const u32 (&a)[4], const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ACTIVATION_PTX "." ACTIVATION_PTX ".f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

template <int BYTES>
inline void copy_by_warp(void* to, const void* from, int lane) {
#pragma unroll
  for (int done = 0; done < BYTES; done += 512)
    if (done + 512 <= BYTES || done + lane * 16 < BYTES)
      copy_16(shared_address(to) + lane * 16 + done, (const char*)from + lane * 16 + done);
}

// One step of x as B operands, and its sum over each group.
struct XFragments {
  u32 b[TOKEN_TILES][2 * STEP_FRAGMENTS];
  float sums[STEP_GROUPS][TOKEN_TILES][4];

  void load(const XStage& stage, int lane, int tokens) {
#pragma unroll
    for (int m = 0; m < TOKEN_TILES; m++) {
      // Absent tokens repeat the last one; their results are dropped.
      const u32 address = shared_address(&stage.x[min(m * 8 + lane % 8, tokens - 1)][lane / 8 * 8]);
#pragma unroll
      for (int i = 0; i < 2 * STEP_FRAGMENTS; i += 4)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(b[m][i]), "=r"(b[m][i + 1]), "=r"(b[m][i + 2]), "=r"(b[m][i + 3])
                     : "r"(address + i * 16) : "memory");
    }
  }

  void sum_group(int group) {
    const u32 ones[4] = {ONE_X2, ONE_X2, ONE_X2, ONE_X2};
#pragma unroll
    for (int m = 0; m < TOKEN_TILES; m++) {
#pragma unroll
      for (int i = 0; i < 4; i++) sums[group][m][i] = 0;
#pragma unroll
      for (int f = 0; f < GROUP_FRAGMENTS; f++) mma(sums[group][m], ones, &b[m][2 * (group * GROUP_FRAGMENTS + f)]);
    }
  }
};

inline void accumulate_group(float (&total)[TOKEN_TILES][4], const LaneCodes& codes, const LaneGroup& scaling,
                             const XFragments& x, int group) {
  u32 centering[2];
  float excess[2];  // of the A operand over `code - zero`
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const float whole_zero = ZERO_POINT == FLOAT ? MIDDLE_CODE : scaling.zero[row];
    centering[row] = centering_x2(whole_zero, row);
    excess[row] = scaling.zero[row] + (CENTER ? -whole_zero : code_bias(row));
  }
  float sum[TOKEN_TILES][4] = {};
#pragma unroll
  for (int f = group * GROUP_FRAGMENTS; f < (group + 1) * GROUP_FRAGMENTS; f++) {
    u32 a[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      a[i] = biased_x2(codes, f * 4 + i);
      if (CENTER) a[i] = add_x2(a[i], centering[i % 2]);
    }
#pragma unroll
    for (int m = 0; m < TOKEN_TILES; m++) mma(sum[m], a, &x.b[m][2 * f]);
  }
#pragma unroll
  for (int m = 0; m < TOKEN_TILES; m++)
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (NEEDS_X_SUMS) sum[m][i] -= excess[i / 2] * x.sums[group][m][i];
      total[m][i] += scaling.scale[i / 2] * sum[m][i];
    }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM) mma_gemm(const __grid_constant__ Problem p) {
  extern __shared__ WarpMemory warps[];
  if (TRIGGER == 0) let_next_kernel_start();
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  // The last block steps back over its neighbour's rows, so that no copy needs a bound.
  const int first_tile = min(int(blockIdx.x) * TILES, p.row_tiles - TILES);
  const int first_token = blockIdx.y * TOKENS, tokens = TOKENS == 1 ? 1 : min(TOKENS, p.tokens - first_token);
  auto& ring = warps[warp].ring;
  const u64 policy = cache_policy(true);
#if BULK
  Barrier* filled = (Barrier*)warps[warp].filled;
  if (lane == 0) {
    for (int i = 0; i < DEPTH; i++) filled[i].init(1);
    publish_barriers();
  }
  __syncwarp();
#endif

  const CodeTile* next_codes = p.codes + i64(warp) * p.row_tiles + first_tile;
  const GroupTile* next_groups = p.groups + i64(warp) * p.group_stride + first_tile;
  auto fetch_weights = [&](int slot, int step) {
    if (step < p.steps) {
      WeightStage& stage = ring.weights[slot];
#if BULK
      if (elect_one()) {
        filled[slot].arrive_expecting(sizeof(WeightStage));
        copy_bulk(stage.codes, next_codes, sizeof(stage.codes), filled[slot], policy);
        copy_bulk(stage.groups, next_groups, sizeof(stage.groups), filled[slot], policy);
      }
#else
      copy_by_warp<sizeof(stage.codes)>(stage.codes, next_codes, lane);
      copy_by_warp<sizeof(stage.groups)>(stage.groups, next_groups, lane);
#endif
    }
    next_codes += WARPS * p.row_tiles;
    next_groups += WARPS * p.group_stride;
  };
  const int first_column = warp * STEP_COLUMNS + lane % 16 * 8;
  const Activation* next_x = p.x + (first_token + lane / 16) * p.x_stride + first_column;
  int columns_left = p.columns - first_column;
  auto fetch_x = [&](int slot, int step) {
    const u32 to = shared_address(&ring.x[slot].x[lane / 16][lane % 16 * 8]);
#pragma unroll
    for (int token = 0; token < TOKENS; token += 2)
      if (step < p.steps && token + lane / 16 < tokens)
        copy_16_or_zeros(to + token * sizeof(XStage::x[0]), next_x + token * p.x_stride, columns_left > 0);
    next_x += WARPS * STEP_COLUMNS;
    columns_left -= WARPS * STEP_COLUMNS;
    commit_copies();
  };

#pragma unroll
  for (int slot = 0; slot < DEPTH; slot++) fetch_weights(slot, warp + slot * WARPS);
  wait_for_previous_kernel();
#pragma unroll
  for (int slot = 0; slot < X_DEPTH; slot++) {
    fetch_x(slot, warp + slot * WARPS);
    if (!BULK) commit_copies();
  }

  float total[TILES][TOKEN_TILES][4] = {};
  RingCursor<DEPTH> weights_at;
  RingCursor<X_DEPTH> x_at;
#pragma unroll 1
  for (int step = warp; step < p.steps; step += WARPS) {
    if (TRIGGER == 1 && step + (DEPTH + 1) * WARPS >= p.steps) let_next_kernel_start();
    if (TRIGGER == 2 && step + WARPS >= p.steps) let_next_kernel_start();
    wait_for_copies<BULK ? X_DEPTH - 1 : X_DEPTH < DEPTH ? 2 * X_DEPTH - 1 : 2 * DEPTH - 2>();
    __syncwarp();
    XFragments x;
    x.load(ring.x[x_at.slot], lane, tokens);
    __syncwarp();
    fetch_x(x_at.slot, step + X_DEPTH * WARPS);
#if BULK
    filled[weights_at.slot].wait(weights_at.parity);
#endif
    const WeightStage& stage = ring.weights[weights_at.slot];
    auto refill = [&] {
      __syncwarp();
      fetch_weights(weights_at.slot, step + DEPTH * WARPS);
      if (!BULK) commit_copies();
    };
    LaneCodes codes[TILES];
    LaneGroup scaling[TILES][STEP_GROUPS];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      codes[tile] = stage.codes[tile].of_lane(lane);
#pragma unroll
      for (int group = 0; group < STEP_GROUPS; group++) scaling[tile][group] = stage.groups[tile].groups[group].of_lane(lane);
    }
    if (EARLY) refill();
#pragma unroll
    for (int group = 0; group < STEP_GROUPS; group++) {
      if (NEEDS_X_SUMS) x.sum_group(group);
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) accumulate_group(total[tile], codes[tile], scaling[tile][group], x, group);
    }
    if (!EARLY) refill();
    weights_at.advance();
    x_at.advance();
  }
  if (TRIGGER) let_next_kernel_start();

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
  __syncthreads();
#pragma unroll 1
  for (u32 i = threadIdx.x; i < tokens * ROWS; i += WARPS * 32) {
    const int token = i / ROWS, row = first_tile * TILE_ROWS + i % ROWS;
    if (row < blockIdx.x * ROWS || row >= p.rows) continue;
    float sum = 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) sum += warps[w].sums[token][i % ROWS];
    if (p.bias) sum += to_float(p.bias[row]);
    p.y[i64(first_token + token) * p.rows + row].bits = u16(splat_x2(sum));
  }
}
