// The Hopper kernel, for all but the smallest batches.
//
// A team is one producer thread and WARPGROUPS of consumers. The producer streams 128-column steps of the weights
// and of x into the team's ring of DEPTH stages. The consumers unpack the weights in registers, TILES row tiles a
// warp, and feed them to `wgmma` as A; B is x, read from shared memory.
//
// With FP8_X, x is E4M3 under a scale a token, and each weight is rounded to E4M3 under a scale a row. FP8 weights
// in blocks stay exact instead: between steps, the sums are rescaled to the next block's scale. They need no
// unpacking, so where a warpgroup's rows are in order, `wgmma` reads A_IN_SHARED memory. With INT8_X too, x is int8,
// and the codes are multiplied as they are.
//
// Teams that share a patch of the output (see schedule.cuh) add their sums through shared memory.
#include "dequantize.cuh"
#include "hopper.cuh"
#include "schedule.cuh"

constexpr int WARPS = 4 * WARPGROUPS, CONSUMER_WARPS = TEAMS * WARPS;
constexpr int WARP_ROWS = TILES * TILE_ROWS;
constexpr int BOX_COLUMNS = 64;  // of 16 bits: the span of the 128-byte swizzle
constexpr int PREFETCH = 2;      // steps fetched before the previous kernel ends; more delay the first x
constexpr int STEP_BOXES = FP8_X ? 1 : 2, FRAGMENTS = 4 * STEP_BOXES;
constexpr bool HAS_ROW_SCALES = FP8_BY_ROW || FP8_X || GLOBAL_SCALES, SCALES_SUMS = HAS_ROW_SCALES || SUM_SCALE != 1;

// Outputs leave in pieces: one warp's rows by 16 tokens.
constexpr int WARP_PIECES = TOKENS / 16, PIECES = WARPS * WARP_PIECES, RANK_PIECES = (PIECES + SPLIT - 1) / SPLIT;

struct Ring {
  Activation x[TEAMS * DEPTH][STEP_BOXES][TOKENS][BOX_COLUMNS];
  CodeTile codes[TEAMS * DEPTH][BLOCK_TILES];
  GroupTile groups[TEAMS * DEPTH][BLOCK_TILES];
};

struct Inbox {
  float4 sums[RANK_PIECES][WAYS][TILES][2][32];
};

struct alignas(16) Staging {
  Activation y[16][WARP_ROWS + 8];  // padded against bank conflicts
};

// An inbox of its own saves a cluster barrier, but large patches have no room for one, and reuse the ring.
constexpr int INBOX_PAST_RING = WAYS == 1 ? 0 : int(sizeof(Inbox)) - (OWN_INBOX ? 0 : int(sizeof(Ring)));

struct Shared {
  Ring ring;
  u8 more_inbox[INBOX_PAST_RING > 0 ? INBOX_PAST_RING : 16];
  Staging staging[CONSUMER_WARPS];
#if FP8_X
  float token_scales[CONSUMER_WARPS][TOKENS];
#endif
  Barrier filled[TEAMS * DEPTH], emptied[TEAMS * DEPTH], delivered;

  Inbox& inbox() { return *(Inbox*)(OWN_INBOX ? (void*)more_inbox : (void*)&ring); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiles.py reserves too little shared memory");

// A position in a team's ring, with the parity of its lap.
struct RingCursor {
  int slot = 0;
  u32 parity = 0;

  void advance() {
    if (++slot == DEPTH) slot = 0, parity ^= 1;
  }
};

inline void produce(const Problem& p, const TensorMap& x, const TensorMap& fp8_codes, Shared& shared, int team) {
  const Schedule schedule(p, team);
  const int first_slot = team * DEPTH;
  const u64 policy = cache_policy(STACKED ? TOKENS <= 32 : schedule.token_blocks == 1);
  const u32 x_bytes = min(TOKENS, p.tokens) * STEP_BOXES * BOX_COLUMNS * 2;
  RingCursor at;
  bool started = false;
  schedule.for_each_patch([&](Patch patch) {
    // Tiles past the last row, and absent tokens, keep stale bytes; their results are dropped.
    const int tiles = min(BLOCK_TILES, p.row_tiles - patch.first_tile);
    auto fetch_weights = [&](int slot, int step) {
      Barrier& filled = shared.filled[slot];
      const u32 code_bytes = (FP8 ? BLOCK_TILES : tiles) * sizeof(CodeTile);
      const u32 group_bytes = FP8_BY_ROW ? 0 : tiles * sizeof(GroupTile);
      filled.arrive_expecting(code_bytes + group_bytes + x_bytes);
      CodeTile* codes = shared.ring.codes[slot];
      if (FP8) fp8_codes.copy(codes, step * BOX_COLUMNS, patch.stored_tile * TILE_ROWS, filled, policy);
      else copy_bulk(codes, p.tile_at(step, patch.stored_tile), code_bytes, filled, policy);
      const GroupTile* groups = p.groups + i64(step) * p.group_stride + patch.stored_tile;
      if (!FP8_BY_ROW) copy_bulk(shared.ring.groups[slot], groups, group_bytes, filled, policy);
    };
    int prefetched_end = schedule.first_step;
    if (!started) {
      prefetched_end = min(schedule.first_step + PREFETCH, schedule.end_step);
      for (int step = schedule.first_step; step < prefetched_end; step++)
        fetch_weights(first_slot + step - schedule.first_step, step);
      wait_for_previous_kernel();
      started = true;
    }
#pragma unroll 1
    for (int step = schedule.first_step; step < schedule.end_step; step++, at.advance()) {
      const int slot = first_slot + at.slot;
      if (step >= prefetched_end) {
        shared.emptied[slot].wait(at.parity ^ 1);
        fetch_weights(slot, step);
      }
#pragma unroll
      for (int box = 0; box < STEP_BOXES; box++)
        x.copy(shared.ring.x[slot][box], (step * STEP_BOXES + box) * BOX_COLUMNS, patch.first_token,
               shared.filled[slot]);
    }
  });
}

struct Consumer {
  const Problem& p;
  Shared& shared;
  const int lane, team, warp;  // the warp counts within its team
  RingCursor at;
  float total[TILES][TOKENS / 2];
  float row_scales[TILES][2];  // while weights are rounded to E4M3, their reciprocals

  template <typename T>
  static void pin_all(T (&sums)[TILES][TOKENS / 2]) {
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int i = 0; i < TOKENS / 2; i++) pin(sums[tile][i]);
  }

  void release(int slot) {
    if (slot >= 0) shared.emptied[slot].arrive();
  }

  int row_of(Patch patch, int tile, int half) const {
    return (patch.first_tile + warp * TILES + tile) * TILE_ROWS + half * 8 + lane / 4;
  }

  static int first_row_of_expert(Patch patch) { return (patch.stored_tile - patch.first_tile) * TILE_ROWS; }

  void start_from(const Activation* bias, Patch patch) {
#if FP8_X
#pragma unroll
    for (int token = lane; token < TOKENS; token += 32)
      copy_4(shared_address(&shared.token_scales[team * WARPS + warp][token]),
             p.token_scales + min(patch.first_token + token, p.tokens - 1));
#endif
    const float* scales = (GLOBAL_SCALES && !FP8_X ? p.global_scales : p.row_scales) + first_row_of_expert(patch);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int row = row_of(patch, tile, half);
        const float start = bias && row < p.rows ? to_float(bias[row]) : 0;
        if (HAS_ROW_SCALES) row_scales[tile][half] = row < p.rows ? scales[row] : 1;
        if (FP8_X && !FP8) row_scales[tile][half] = __fdividef(1, row_scales[tile][half]);
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) total[tile][i / 2 * 4 + half * 2 + i % 2] = start;
      }
    pin_all(total);
  }

  float token_scale(int token) const {
#if FP8_X
    return shared.token_scales[team * WARPS + warp][token];
#else
    return 1;
#endif
  }

  void scale_and_add(const Activation* bias, Patch patch) {
    if (FP8_X) wait_for_copies(), __syncwarp();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const int row = row_of(patch, tile, half);
        const float addend = bias && row < p.rows ? to_float(bias[row]) : 0;
        float scale = HAS_ROW_SCALES ? row_scales[tile][half] : 1;
        if (FP8_X && !FP8) scale = __fdividef(1, scale);
        if (FP8_X && GLOBAL_SCALES && row < p.rows) scale *= p.global_scales[first_row_of_expert(patch) + row];
        scale *= SUM_SCALE;
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) {
          float& sum = total[tile][i / 2 * 4 + half * 2 + i % 2];
          sum = sum * (scale * token_scale(i / 2 * 8 + lane % 4 * 2 + i % 2)) + addend;
        }
      }
  }

  // `row_scales` holds the unit of the sums.
  void rescale_to(const GroupTile* groups) {
    float ratios[TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
      const float scale = groups[i / 2].groups[0].of_lane(lane).scale(i % 2);
      ratios[i / 2][i % 2] = __fdividef(row_scales[i / 2][i % 2], scale);
      row_scales[i / 2][i % 2] = scale;
    }
    wgmma_wait<0>();
    pin_all(total);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int i = 0; i < TOKENS / 2; i++) total[tile][i] *= ratios[tile][i / 2 % 2];
    pin_all(total);
  }

  void multiply(int steps) {
#if INT8_X
    Sum sums[TILES][TOKENS / 2] = {};
    pin_all(sums);
#else
    auto& sums = total;
#endif
    int previous_slot = -1;
#pragma unroll 1
    for (int step = 0; step < steps; step++, at.advance()) {
      const int slot = team * DEPTH + at.slot;
      shared.filled[slot].wait(at.parity);
      if (FP8 && FP8_X && !FP8_BY_ROW) rescale_to(&shared.ring.groups[slot][warp * TILES]);
#if !(FP8 && FP8_X)
      LaneCodes codes[TILES];
      Dequantizer dequantizers[TILES];
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) codes[tile] = shared.ring.codes[slot][warp * TILES + tile].of_lane(lane);
#endif
      const u32 x = operand_address(shared.ring.x[slot]);
#if A_IN_SHARED
      const u32 a = operand_address(&shared.ring.codes[slot][warp / 4 * 4]);
      wgmma_begin();
#pragma unroll
      for (int f = 0; f < FRAGMENTS; f++) wgmma(sums[0], operand_descriptor(a + f * 2), operand_descriptor(x + f * 2));
      wgmma_commit();
      release(previous_slot);  // `rescale_to` has waited for its products
#else
      // The fragments unpacked while the last ones multiply. With too few registers, the compiler serializes `wgmma`.
      constexpr bool HAS_ROOM_FOR_TWO = CONSUMER_REGISTERS - TILES * TOKENS / 2 >= 30 * (TILES + 1);
      constexpr int BATCH = !FP8_X && HAS_ROOM_FOR_TWO ? 2 : 1;
#pragma unroll
      for (int first = 0; first < FRAGMENTS; first += BATCH) {
        u32 a[BATCH][TILES][4];
#pragma unroll
        for (int f = first; f < first + BATCH; f++)
#pragma unroll
          for (int tile = 0; tile < TILES; tile++) {
#if FP8 && FP8_X
            // Not the whole step ahead: that would overwrite the registers of a wgmma that still runs.
            shared.ring.codes[slot][warp * TILES + tile].load_four(a[f - first][tile], lane, f);
#else
            const GroupTile& groups = shared.ring.groups[slot][warp * TILES + tile];
            unpack_fragment(a[f - first][tile], f, codes[tile], groups, lane, row_scales[tile], dequantizers[tile]);
#endif
#pragma unroll
            for (u32& value : a[f - first][tile]) pin(value);
          }
        wgmma_begin();
#pragma unroll
        for (int f = first; f < first + BATCH; f++) {
          const u64 b = operand_descriptor(x + f / 4 * sizeof(Ring::x[0][0]) / 16 + f % 4 * 2);
#pragma unroll
          for (int tile = 0; tile < TILES; tile++) wgmma(sums[tile], a[f - first][tile], b);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (first == 0) release(previous_slot);
      }
#endif
      previous_slot = slot;
    }
    wgmma_wait<0>();
    pin_all(sums);
    release(previous_slot);
#if INT8_X
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
#pragma unroll
      for (int i = 0; i < TOKENS / 2; i++) total[tile][i] = int(sums[tile][i]);
#endif
  }

  // The accumulators hold y transposed, so a piece turns over in shared memory on its way out.
  void store_piece(const float (&sums)[TILES][8], int first_row, int first_token, int end_token) {
    Staging& staging = shared.staging[team * WARPS + warp];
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
      if (first_token + token < end_token && first_row + row < p.rows)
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
      const int first_row = patch.first_tile * TILE_ROWS + warp * WARP_ROWS;
      store_piece(sums, first_row, patch.first_token + piece * 16, patch.end_token);
    }
  }

  // Each piece goes to one block of the cluster. Returns when this block's inbox is complete.
  void exchange(int pieces, const Schedule& schedule) {
    if (SPLIT > 1) {
      const int own_pieces = (pieces - schedule.rank + SPLIT - 1) / SPLIT;
      const u32 foreign_bytes = own_pieces * (WAYS - TEAMS) * sizeof(Inbox::sums[0][0]);
      if (threadIdx.x == 0) shared.delivered.arrive_expecting(foreign_bytes);
      if (!OWN_INBOX) cluster_arrive();
      cluster_wait();
    } else if (!OWN_INBOX) {
      sync_threads(1, 32 * CONSUMER_WARPS);
    }
#pragma unroll
    for (int piece = 0; piece < WARP_PIECES; piece++) {
      const int index = piece * WARPS + warp;
      if (index >= pieces) break;
#pragma unroll
      for (int tile = 0; tile < TILES; tile++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const float* sum = &total[tile][piece * 8 + half * 4];
          const float4 values = {sum[0], sum[1], sum[2], sum[3]};
          float4* to = &shared.inbox().sums[index / SPLIT][schedule.way][tile][half][lane];
          // Sending moves only 16 bytes a cycle, even to this block itself.
          if (SPLIT == 1 || index % SPLIT == schedule.rank) *to = values;
          else send_to_rank(index % SPLIT, to, values, shared.delivered);
        }
    }
    sync_threads(1, 32 * CONSUMER_WARPS);
    if (SPLIT > 1) shared.delivered.wait(0);
  }

  // The teams' sums meet in a fixed order, so the same input gives the same bits.
  void reduce_and_store(Patch patch, const Schedule& schedule) {
    const int pieces = min(WARP_PIECES, (p.tokens - patch.first_token + 15) / 16) * WARPS;
    exchange(pieces, schedule);
#pragma unroll 1
    for (int index = (team * WARPS + warp) * SPLIT + schedule.rank; index < pieces; index += CONSUMER_WARPS * SPLIT) {
      float sums[TILES][8] = {};
#pragma unroll
      for (int from = 0; from < WAYS; from++)
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
#pragma unroll
          for (int half = 0; half < 2; half++) {
            const float4 part = shared.inbox().sums[index / SPLIT][from][tile][half][lane];
            float* sum = &sums[tile][half * 4];
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
          }
      const int first_row = patch.first_tile * TILE_ROWS + index % WARPS * WARP_ROWS;
      store_piece(sums, first_row, patch.first_token + index / WARPS * 16, patch.end_token);
    }
  }
};

extern "C" __global__ void __maxnreg__(LAUNCH_REGISTERS)
    wgmma_gemm(const __grid_constant__ Problem p, const __grid_constant__ TensorMap x,
               const __grid_constant__ TensorMap fp8_codes) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  let_next_kernel_start();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp == 0 && elect_one()) {
    for (Barrier& filled : shared.filled) filled.init(1);
    for (Barrier& emptied : shared.emptied) emptied.init(32 * WARPS);
    shared.delivered.init(1);
    if (SPLIT > 1) fence_barriers_for_cluster();
    fence_for_copy_engine();
  }
  if (threadIdx.x == 32 * CONSUMER_WARPS) x.prefetch();
  __syncthreads();
  // The producers too: compute-sanitizer blocks here, and would wait for their exit.
  if (SPLIT > 1 && OWN_INBOX) cluster_arrive();

  if (warp >= CONSUMER_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    const int team = warp - CONSUMER_WARPS;
    if (team < TEAMS && elect_one()) produce(p, x, fp8_codes, shared, team);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    const int team = TEAMS == 1 ? 0 : warp / WARPS;
    const Schedule schedule(p, team);
    Consumer consumer{p, shared, int(threadIdx.x % 32), team, warp - team * WARPS};
    wait_for_previous_kernel();
    schedule.for_each_patch([&](Patch patch) {
      const Activation* bias = schedule.way == 0 ? p.bias : nullptr;
      if (STACKED && bias) bias += (patch.stored_tile - patch.first_tile) / p.row_tiles * p.rows;
      consumer.start_from(SCALES_SUMS ? nullptr : bias, patch);
      consumer.multiply(schedule.end_step - schedule.first_step);
      if (SCALES_SUMS) consumer.scale_and_add(bias, patch);
      if (WAYS == 1) consumer.store(patch);
      else consumer.reduce_and_store(patch, schedule);
    });
  }
}
