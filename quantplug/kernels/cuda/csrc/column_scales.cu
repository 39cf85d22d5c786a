// Small batches of a QuantWeight, in its own layout, whose groups run down the columns, as HQQ's axis 0 does.
//
// A block owns ROWS rows of one row group, wherever they lie, and 8 tokens. Its WARPS take turns at the 128-column
// steps. `mma` takes the columns in any order that x shares, so each lane simply has a run of 32.
// Compile-time: BITS (below 8), SCALE_TYPE, ZERO_TYPE, ROWS, WARPS.
#include "async.cuh"
#include "mma.cuh"

constexpr int TILES = ROWS / 16, RUN = 32, MIDDLE_CODE = 1 << (BITS - 1);

// column_scales.py mirrors this struct.
struct Product {
  const u32* codes;
  const SCALE_TYPE* scales;
  const ZERO_TYPE* zeros;  // may be null
  const int* row_group;
  const int* block_rows;  // [blocks, ROWS]; the first of each is a row, and -1 pads the last ones
  const Activation *x, *bias;
  Activation* y;
  i64 x_stride;
  int tokens, rows, columns;  // the columns are whole runs
};

template <typename T>
struct alignas(16) Run {
  T values[RUN];
};

struct alignas(BITS % 4 ? BITS % 2 ? 4 : 8 : 16) CodeRun {
  u32 words[BITS];

  // Codes 2i and 2i + 1, less the middle code. As in integer_codes.cuh, they are masked into a power of two.
  u32 centered_x2(int i) const {
    constexpr u32 BIAS = power_of_two_x2(Activation::MANTISSA), MASK = (1 << BITS) - 1;
    const int word = 2 * i * BITS / 32, offset = 2 * i * BITS % 32;
    const u32 both = __funnelshift_r(words[word], words[min(word + 1, BITS - 1)], offset);
    return add_x2(BIAS | both & MASK | both << (16 - BITS) & MASK << 16, SIGN_X2 | BIAS | MIDDLE_CODE * BOTH_HALVES);
  }
};

extern "C" __global__ void __launch_bounds__(WARPS * 32) column_scales(const __grid_constant__ Product p) {
  __shared__ float sums[WARPS][8][ROWS + 4];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, runs = p.columns / RUN, first_token = blockIdx.y * 8;
  const int* own_rows = p.block_rows + blockIdx.x * ROWS;
  const CodeRun* rows[2 * TILES];
#pragma unroll
  for (int i = 0; i < 2 * TILES; i++)
    rows[i] = (const CodeRun*)p.codes + i64(max(own_rows[i * 8 + lane / 4], 0)) * runs;
  const i64 table = i64(p.row_group[own_rows[0]]) * runs;
  const Activation* token = p.x + min(first_token + lane / 4, p.tokens - 1) * p.x_stride;

  float total[TILES][4] = {};
#pragma unroll 1
  for (int first_run = warp * 4; first_run < runs; first_run += WARPS * 4) {
    const int run = min(first_run + lane % 4, runs - 1);
    CodeRun codes[2 * TILES];
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) codes[i] = rows[i][run];
    const Run<SCALE_TYPE> scales = ((const Run<SCALE_TYPE>*)p.scales)[table + run];
    Run<ZERO_TYPE> zeros;
    if (p.zeros) zeros = ((const Run<ZERO_TYPE>*)p.zeros)[table + run];
    if (first_run + WARPS * 4 >= runs) let_next_kernel_start();
    wait_for_previous_kernel();
    Octet x[RUN / 8] = {};
#pragma unroll
    for (int i = 0; i < RUN / 8; i++)
      if (first_run + lane % 4 < runs) x[i] = ((const Octet*)token)[run * RUN / 8 + i];

#pragma unroll
    for (int f = 0; f < RUN / 4; f++) {
      u32 a[TILES][4];
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const int pair = 2 * f + side;
        auto scale = [&](int i) { return to_float(scales.values[2 * pair + i]); };
        auto zero = [&](int i) { return p.zeros ? to_float(zeros.values[2 * pair + i]) : MIDDLE_CODE; };
        auto rest = [&](int i) { return (MIDDLE_CODE - zero(i)) * scale(i); };
        const u32 factors = Activation::x2(scale(0), scale(1)), rests = Activation::x2(rest(0), rest(1));
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++)
          a[i / 2][2 * side + i % 2] = Activation::fma_x2(codes[i].centered_x2(pair), factors, rests);
      }
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) mma(total[tile], a[tile], &x[f / 2].pairs[f % 2 * 2]);
    }
  }
  let_next_kernel_start();
  wait_for_previous_kernel();

#pragma unroll
  for (int tile = 0; tile < TILES; tile++)
#pragma unroll
    for (int i = 0; i < 4; i++) sums[warp][lane % 4 * 2 + i % 2][tile * 16 + i / 2 * 8 + lane / 4] = total[tile][i];
  __syncthreads();
  for (int i = threadIdx.x; i < min(8, p.tokens - first_token) * ROWS; i += WARPS * 32) {
    const int row = own_rows[i % ROWS];
    if (row < 0) continue;
    float sum = p.bias ? to_float(p.bias[row]) : 0;
#pragma unroll
    for (int w = 0; w < WARPS; w++) sum += sums[w][i / ROWS][i % ROWS];
    p.y[i64(first_token + i / ROWS) * p.rows + row].bits = u16(splat_x2(sum));
  }
}
