// Writes the weight as a dense matrix y[ceil(rows / 16) * 16, steps * 128], rounded once. One warp a tile.
// With FP8_X it is E4M3 under a scale a row, in the order of columns that prologue.cu gives x.
#include "dequantize.cuh"

extern "C" __global__ void __launch_bounds__(WARPS * 32) unpack(const __grid_constant__ Problem p) {
  // Fragments pass through shared memory, so that rows leave in whole cache lines.
  __shared__ alignas(16) u32 staging[WARPS][TILE_ROWS][STEP_COLUMNS / 2 + 4];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int tile = blockIdx.x, step = blockIdx.y * WARPS + warp;
  if (step >= p.steps) return;

#if FP8
  LaneCodes codes;
#pragma unroll
  for (int word = 0; word < 2 * STEP_FRAGMENTS; word++) {
    const u8* row = (const u8*)p.tile_at(step, tile) + (word % 2 * 8 + lane / 4) * p.row_bytes();
    codes.words[word] = ((const u32*)row)[word / 2 * 4 + lane % 4];
  }
#else
  const LaneCodes codes = p.tile_at(step, tile)->of_lane(lane);
#endif
  const GroupTile& groups = p.groups[i64(step) * p.group_stride + tile];
#if FP8_X
  const float* scales = p.row_scales + tile * TILE_ROWS + lane / 4;
  const float factors[2] = {__fdividef(1, scales[0]), __fdividef(1, scales[8])};
  Dequantizer dequantizer;
#pragma unroll
  for (int f = 0; f < 4; f++) {
    u32 a[4];
    unpack_fragment(a, f, codes, groups, lane, factors, dequantizer);
#pragma unroll
    for (int i = 0; i < 4; i++) staging[warp][i % 2 * 8 + lane / 4][f * 8 + i / 2 * 4 + lane % 4] = a[i];
  }
#else
  LaneGroup scaling;
#pragma unroll
  for (int index = 0; index < STEP_FRAGMENTS * 4; index++) {
    if (starts_group(index)) scaling = groups.groups[group_of(index)].of_lane(lane);
    const int row = index % 2;
    const u32 pair = codes_x2(codes, index);
    float scale = scaling.scale(row);
    if (GLOBAL_SCALES) scale *= p.global_scales[tile * TILE_ROWS + row * 8 + lane / 4];
    auto weight = [&](u16 code) { return (to_float(Activation{code}) - scaling.zero(row)) * scale; };
    staging[warp][row * 8 + lane / 4][index / 2 * 4 + lane % 4] = Activation::x2(weight(pair), weight(pair >> 16));
  }
#endif
  __syncwarp();
  constexpr int VECTORS = FP8_X ? 8 : 16;  // of a row's step
#pragma unroll
  for (int row = lane / VECTORS; row < TILE_ROWS; row += 32 / VECTORS) {
    uint4* to = (uint4*)p.y + (i64(tile * TILE_ROWS + row) * p.steps + step) * VECTORS;
    to[lane % VECTORS] = ((const uint4*)staging[warp][row])[lane % VECTORS];
  }
}
