// Small batches of a QuantWeight, in its own layout, whose groups run down the columns, as HQQ's axis 0 does.
//
// A block owns ROWS rows of one row group, wherever they lie, and 8 tokens. Its WARPS take turns at the 128-column
// steps. `mma` takes the columns in any order that x shares, so each lane simply has a run of 32.
// Compile-time: BITS (below 8), SCALE_TYPE, ZERO_TYPE, ROWS, WARPS, BLOCKS_PER_SM.
#include "async.cuh"
#include "mma.cuh"
#include "unpacked.cuh"

constexpr int TILES = ROWS / 16, RUN = 32, MIDDLE_CODE = 1 << (BITS - 1);

// A register pairs two columns of a run. Where it can, it takes those whose codes lie 16 bits apart already.
constexpr int APART = 16 % BITS ? 1 : 16 / BITS;
constexpr int column_of(int pair, int half) { return pair / APART * 2 * APART + pair % APART + half * APART; }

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

  float at(int pair, int half) const { return to_float(values[column_of(pair, half)]); }
  u32 x2(int pair) const { return Activation::x2(at(pair, 0), at(pair, 1)); }
};

template <>
struct alignas(16) Run<Activation> {
  u32 words[RUN / 2];

  float at(int pair, int half) const { return Activation::half_of(x2(pair), half); }
  u32 x2(int pair) const {
    const u32 first = words[column_of(pair, 0) / 2];
    return APART == 1 ? first : __byte_perm(first, words[column_of(pair, 1) / 2], pair % 2 ? 0x7632 : 0x5410);
  }
};

// The weights that the middle code stands for. A zero-point of another type may be too large for an activation.
template <typename Scales, typename Zeros>
inline u32 middles_x2(const Scales& scales, const Zeros& zeros, int pair) {
  auto middle = [&](int half) { return (MIDDLE_CODE - zeros.at(pair, half)) * scales.at(pair, half); };
  return Activation::x2(middle(0), middle(1));
}
inline u32 middles_x2(const Run<Activation>& scales, const Run<Activation>& zeros, int pair) {
  const u32 steps = Activation::fma_x2(zeros.x2(pair), SIGN_X2 | ONE_X2, splat_x2(MIDDLE_CODE));
  return Activation::fma_x2(steps, scales.x2(pair), 0);
}

struct alignas(BITS % 4 ? BITS % 2 ? 4 : 8 : 16) CodeRun {
  u32 words[BITS];

  // Less the middle code. As in integer_codes.cuh, they are masked into a power of two.
  u32 centered_x2(int pair) const {
    constexpr u32 BIAS = power_of_two_x2(Activation::MANTISSA), MASK = (1 << BITS) - 1;
    const int word = column_of(pair, 0) * BITS / 32, offset = column_of(pair, 0) * BITS % 32;
    u32 both = __funnelshift_r(words[word], words[min(word + 1, BITS - 1)], offset);
    if (APART == 1) both = both & 0xffff | both << (16 - BITS) & 0xffff0000;
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(both) : "n"(MASK * BOTH_HALVES), "r"(BIAS));  // and, then or
    return add_x2(both, SIGN_X2 | BIAS | MIDDLE_CODE * BOTH_HALVES);
  }
};

inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

extern "C" __global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
column_scales(const __grid_constant__ Product p) {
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
    Run<ZERO_TYPE> zeros = {};
    if (p.zeros) zeros = ((const Run<ZERO_TYPE>*)p.zeros)[table + run];
    if (const int next = run + WARPS * 4; next < runs) {  // there are no registers to spare for loading ahead
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) prefetch(rows[i] + next);
      prefetch((const Run<SCALE_TYPE>*)p.scales + table + next);
      if (p.zeros) prefetch((const Run<ZERO_TYPE>*)p.zeros + table + next);
    }
    if (first_run + WARPS * 4 >= runs) let_next_kernel_start();
    wait_for_previous_kernel();
    Run<Activation> x = {};
    if (first_run + lane % 4 < runs) x = ((const Run<Activation>*)token)[run];

#pragma unroll
    for (int f = 0; f < RUN / 4; f++) {
      u32 a[TILES][4], b[2];
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const int pair = 2 * f + side;
        const u32 factors = scales.x2(pair), middles = middles_x2(scales, zeros, pair) & (p.zeros ? ~0u : 0);
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++)
          a[i / 2][2 * side + i % 2] = Activation::fma_x2(codes[i].centered_x2(pair), factors, middles);
        b[side] = x.x2(pair);
      }
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) mma(total[tile], a[tile], b);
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
