// The Hopper kernel, for all but the smallest batches.
//
// One producer thread streams 128-column steps of the weights and of x into a ring of DEPTH stages. WARPGROUPS
// of consumers unpack the weights in registers, TILES row tiles a warp, and feed them to `wgmma` as A; B is x,
// read from shared memory. With SPLIT = 1, a block loops over patches of ROWS x TOKENS outputs. Otherwise a
// cluster of SPLIT blocks shares the steps of one patch, and adds its sums through shared memory.
#include "hopper.cuh"
#include "layout.cuh"

constexpr int WARPS = 4 * WARPGROUPS, THREADS = 32 * WARPS + 128;
constexpr int BLOCK_TILES = WARPS * TILES, WARP_ROWS = TILES * TILE_ROWS;
constexpr int BOX_COLUMNS = 64;  // the span of the 128-byte swizzle

// The producers hand their registers to the consumers.
constexpr int LAUNCH_REGISTERS = 65536 / (BLOCKS_PER_SM * THREADS) / 8 * 8, PRODUCER_REGISTERS = 32;
constexpr int SPARE_REGISTERS = (LAUNCH_REGISTERS - PRODUCER_REGISTERS) / WARPGROUPS / 8 * 8;
constexpr int CONSUMER_REGISTERS = LAUNCH_REGISTERS + SPARE_REGISTERS;

// Outputs leave in pieces: one warp's rows by 16 tokens.
constexpr int WARP_PIECES = TOKENS / 16, PIECES = WARPS * WARP_PIECES, RANK_PIECES = (PIECES + SPLIT - 1) / SPLIT;

struct Ring {
  Activation x[DEPTH][STEP_COLUMNS / BOX_COLUMNS][TOKENS][BOX_COLUMNS];
  CodeTile codes[DEPTH][BLOCK_TILES];
  GroupTile groups[DEPTH][BLOCK_TILES];
};

struct Inbox {
  float4 sums[RANK_PIECES][SPLIT][TILES][2][32];
};

struct alignas(16) Staging {
  Activation y[16][WARP_ROWS + 8];  // padded against bank conflicts
};

// An inbox of its own saves a cluster barrier, but large patches have no room for one.
struct Shared {
  Ring ring;
  u8 more_inbox[SPLIT == 1 ? 16 : OWN_INBOX ? sizeof(Inbox) : sizeof(Inbox) > sizeof(Ring) ? sizeof(Inbox) - sizeof(Ring) : 16];
  Staging staging[WARPS];
  Barrier filled[DEPTH], emptied[DEPTH];

  Inbox& inbox() { return *(Inbox*)(OWN_INBOX ? (void*)more_inbox : (void*)&ring); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiles.py reserves too little shared memory");

struct Patch {
  int first_tile, first_token;
};

// This block's share of the work.
struct Schedule {
  static constexpr int BAND = 1024 / TOKENS;
  int row_blocks, token_blocks, rank, first_step, end_step;

  Schedule(const Problem& p)
      : row_blocks((p.row_tiles + BLOCK_TILES - 1) / BLOCK_TILES),
        token_blocks((p.tokens + TOKENS - 1) / TOKENS),
        rank(blockIdx.x % SPLIT),
        first_step(p.steps * rank / SPLIT),
        end_step(p.steps * (rank + 1) / SPLIT) {}

  // Patches go down bands of 1024 tokens, so that the blocks that run together share x and weights in the L2.
  Patch patch(int index) const {
    if (token_blocks == 1) return {index * BLOCK_TILES, 0};
    const int band = index / (BAND * row_blocks), within = index % (BAND * row_blocks);
    const int width = min(BAND, token_blocks - band * BAND);
    return {within / width * BLOCK_TILES, (band * BAND + within % width) * TOKENS};
  }

  template <typename Work>
  void for_each_patch(Work work) const {
    int index = blockIdx.x / SPLIT;
#pragma unroll 1
    do work(patch(index));
    while (SPLIT == 1 && (index += gridDim.x) < row_blocks * token_blocks);
  }
};

inline void produce(const Problem& p, const TensorMap& x, Shared& shared) {
  const Schedule schedule(p);
  const u64 policy = cache_policy(schedule.token_blocks == 1);
  RingCursor<DEPTH> at;
  bool started = false;
  schedule.for_each_patch([&](Patch patch) {
    // Tiles past the last row keep stale bytes; their results are dropped.
    const int tiles = min(BLOCK_TILES, p.row_tiles - patch.first_tile);
    auto fetch_weights = [&](int slot, int step) {
      Barrier& filled = shared.filled[slot];
      filled.arrive_expecting(tiles * (sizeof(CodeTile) + sizeof(GroupTile)) + sizeof(Ring::x[0]));
      copy_bulk(shared.ring.codes[slot], p.codes + i64(step) * p.row_tiles + patch.first_tile,
                tiles * sizeof(CodeTile), filled, policy);
      copy_bulk(shared.ring.groups[slot], p.groups + i64(step) * p.group_stride + patch.first_tile,
                tiles * sizeof(GroupTile), filled, policy);
    };
    int prefetched_end = schedule.first_step;
    if (!started) {
      prefetched_end = min(schedule.first_step + DEPTH, schedule.end_step);
      for (int step = schedule.first_step; step < prefetched_end; step++) fetch_weights(step - schedule.first_step, step);
      wait_for_previous_kernel();
      started = true;
    }
#pragma unroll 1
    for (int step = schedule.first_step; step < schedule.end_step; step++, at.advance()) {
      if (step >= prefetched_end) {
        shared.emptied[at.slot].wait(at.parity ^ 1);
        fetch_weights(at.slot, step);
      }
#pragma unroll
      for (int box = 0; box < STEP_COLUMNS / BOX_COLUMNS; box++)
        x.copy(shared.ring.x[at.slot][box], step * STEP_COLUMNS + box * BOX_COLUMNS, patch.first_token,
               shared.filled[at.slot]);
    }
  });
  if (TRIGGER == 1) let_next_kernel_start();
}

// Turns a lane's codes of one group into weights. The whole part of the zero-point comes off exactly.
struct Dequantizer {
  u32 centering[2], scale[2], rest[2];

  void set(const LaneGroup& group) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float zero = group.zero[row];
      const float whole = ZERO_POINT == FLOAT ? rintf(fminf(fmaxf(zero, 0), LARGEST_CODE)) : zero;
      centering[row] = centering_x2(whole, row);
      scale[row] = splat_x2(group.scale[row]);
      rest[row] = ZERO_POINT == FLOAT ? splat_x2((whole - zero) * group.scale[row]) : SIGN_X2;
    }
  }

  u32 weights_x2(const LaneCodes& codes, int index) const {
    const int row = index % 2;
    return Activation::fma_x2(add_x2(biased_x2(codes, index), centering[row]), scale[row], rest[row]);
  }
};

struct Consumer {
  const Problem& p;
  Shared& shared;
  const int lane, warp;
  RingCursor<DEPTH> at;
  float total[TILES][TOKENS / 2];

  void pin_totals() {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int i = 0; i < TOKENS / 2; i++) pin(total[tile][i]);
  }

  void release(int slot) {
    if (lane == 0 && slot >= 0) shared.emptied[slot].arrive();
  }

  void start_from(const Activation* bias, Patch patch) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int row = (patch.first_tile + warp * TILES + tile) * TILE_ROWS + half * 8 + lane / 4;
        const float start = bias && row < p.rows ? to_float(bias[row]) : 0;
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) total[tile][i / 2 * 4 + half * 2 + i % 2] = start;
      }
    pin_totals();
  }

  // While one batch of BATCH fragments multiplies, the next is unpacked.
  void multiply(int steps) {
    int previous_slot = -1;
#pragma unroll 1
    for (int step = 0; step < steps; step++, at.advance()) {
      shared.filled[at.slot].wait(at.parity);
      LaneCodes codes[TILES];
      Dequantizer dequantizers[TILES];
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) codes[tile] = shared.ring.codes[at.slot][warp * TILES + tile].of_lane(lane);
      const u32 x = shared_address(shared.ring.x[at.slot]) % (1 << 18) / 16;
#pragma unroll
      for (int first = 0; first < STEP_FRAGMENTS; first += BATCH) {
        u32 a[BATCH][TILES][4];
#pragma unroll
        for (int f = first; f < first + BATCH; f++)
#pragma unroll
          for (int tile = 0; tile < TILES; tile++) {
            const GroupTile& groups = shared.ring.groups[at.slot][warp * TILES + tile];
            if (f % GROUP_FRAGMENTS == 0) dequantizers[tile].set(groups.groups[f / GROUP_FRAGMENTS].of_lane(lane));
#pragma unroll
            for (int i = 0; i < 4; i++) pin(a[f - first][tile][i] = dequantizers[tile].weights_x2(codes[tile], f * 4 + i));
          }
        wgmma_begin();
#pragma unroll
        for (int f = first; f < first + BATCH; f++)
#pragma unroll
          for (int tile = 0; tile < TILES; tile++)
            wgmma(total[tile], a[f - first][tile], operand_descriptor(x + f / 4 * sizeof(Ring::x[0][0]) / 16 + f % 4 * 2));
        wgmma_commit();
        wgmma_wait<1>();
        if (first == 0) release(previous_slot);
      }
      previous_slot = at.slot;
    }
    wgmma_wait<0>();
    pin_totals();
    release(previous_slot);
  }

  // The accumulators hold y transposed, so a piece turns over in shared memory on its way out.
  void store_piece(const float (&sums)[TILES][8], int first_row, int first_token) {
    Staging& staging = shared.staging[warp];
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      u32 matrices[4];
#pragma unroll
      for (int i = 0; i < 4; i++) matrices[i] = Activation::x2(sums[tile][2 * i], sums[tile][2 * i + 1]);
      store_transposed(&staging.y[lane / 16 * 8 + lane % 8][tile * TILE_ROWS + lane / 8 % 2 * 8], matrices);
    }
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < TILES; pass++) {
      const int token = (pass * 32 + lane) / (WARP_ROWS / 8), row = (pass * 32 + lane) % (WARP_ROWS / 8) * 8;
      const uint4 values = *(const uint4*)&staging.y[token][row];
      if (first_token + token < p.tokens && first_row + row < p.rows)
        *(uint4*)(p.y + i64(first_token + token) * p.rows + first_row + row) = values;
    }
    __syncwarp();
  }

  void store(Patch patch) {
#pragma unroll
    for (int piece = 0; piece < WARP_PIECES; piece++) {
      float sums[TILES][8];
#pragma unroll
      for (int tile = 0; tile < TILES; tile++)
#pragma unroll
        for (int i = 0; i < 8; i++) sums[tile][i] = total[tile][piece * 8 + i];
      store_piece(sums, patch.first_tile * TILE_ROWS + warp * WARP_ROWS, patch.first_token + piece * 16);
    }
  }

  // Each piece goes to one block of the cluster, which adds the ranks' sums in a fixed order.
  void reduce_and_store(Patch patch, int rank) {
    Inbox& inbox = shared.inbox();
    if (!OWN_INBOX) cluster_arrive_relaxed();
    cluster_wait();
#pragma unroll
    for (int piece = 0; piece < WARP_PIECES; piece++) {
      const int index = piece * WARPS + warp;
      if (patch.first_token + piece * 16 >= p.tokens) break;
#pragma unroll
      for (int tile = 0; tile < TILES; tile++)
#pragma unroll
        for (int half = 0; half < 2; half++)
          store_to_rank(index % SPLIT, &inbox.sums[index / SPLIT][rank][tile][half][lane], &total[tile][piece * 8 + half * 4]);
    }
    cluster_arrive();
    cluster_wait();
    for (int index = warp * SPLIT + rank; index < PIECES; index += WARPS * SPLIT) {
      const int first_token = patch.first_token + index / WARPS * 16;
      if (first_token >= p.tokens) break;
      float sums[TILES][8] = {};
#pragma unroll
      for (int from = 0; from < SPLIT; from++)
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
#pragma unroll
          for (int half = 0; half < 2; half++) {
            const float4 part = inbox.sums[index / SPLIT][from][tile][half][lane];
            float* sum = &sums[tile][half * 4];
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
          }
      store_piece(sums, patch.first_tile * TILE_ROWS + index % WARPS * WARP_ROWS, first_token);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    wgmma_gemm(const __grid_constant__ Problem p, const __grid_constant__ TensorMap x) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  if (TRIGGER == 0) let_next_kernel_start();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < DEPTH) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(WARPS);
    publish_barriers();
  }
  if (threadIdx.x == 32 * WARPS) x.prefetch();
  __syncthreads();

  if (warp >= WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == WARPS && elect_one()) produce(p, x, shared);
  } else {
    grow_registers<(CONSUMER_REGISTERS < 240 ? CONSUMER_REGISTERS : 240)>();
    if (SPLIT > 1 && OWN_INBOX) cluster_arrive_relaxed();
    if (TRIGGER == 1) let_next_kernel_start();
    const Schedule schedule(p);
    Consumer consumer{p, shared, int(threadIdx.x % 32), warp};
    wait_for_previous_kernel();
    schedule.for_each_patch([&](Patch patch) {
      consumer.start_from(schedule.rank == 0 ? p.bias : nullptr, patch);
      consumer.multiply(schedule.end_step - schedule.first_step);
      if (SPLIT == 1) consumer.store(patch);
      else consumer.reduce_and_store(patch, schedule.rank);
    });
  }
}
