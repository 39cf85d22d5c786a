// Makes a GEMM's input in one launch: the norm or the gated activation that comes before it, a rotation, the weight's
// order of columns, and quantizing to 8 bits. The GEMM starts at once, and fetches its weights meanwhile.
//
// A block does one token, and a thread keeps VECTORS vectors of 8 values in registers between the passes.
// Compile-time: NORMS, GATE (an activation, or -1), KEEPS_STEP, ROTATES, GATHERS, QUANTIZES, TO_INT8 (else to E4M3),
// THREADS, VECTORS.
#include "activations.cuh"
#include "gather.cuh"

// prologue.py mirrors this struct. Widths and strides count vectors.
struct Prologue {
  const Octet* x;
  const Octet* other;  // a norm's residual, which may be null; or a gate's up projection
  const Octet* weights;
  const uint4* column_scales;  // a rotation's, in float16
  const uint4* sources;        // as in gather.cuh
  Octet* sums;                 // x + residual; may be `other` itself
  Octet* step_out;             // with KEEPS_STEP: the norm's or the gate's result
  void* out;
  float* scales;  // by token
  i64 x_stride, other_stride;
  int x_width, out_width;
  float epsilon, weight_offset, limit;
};

// Every thread gets the result. `combine` must give its argument for 0. `value` is already that of a warp.
template <typename Combine>
inline float over_warps(float value, float (&by_warp)[THREADS / 32], Combine combine) {
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  float ways[4] = {};  // shorter than a second round of shuffles
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; warp++) ways[warp % 4] = combine(ways[warp % 4], by_warp[warp]);
  return combine(combine(ways[0], ways[1]), combine(ways[2], ways[3]));
}

// The Hadamard transform of a block of 64 scaled columns, which eight neighbouring lanes hold. All lanes must call it.
inline Octet rotated(const Octet& x, const uint4& scales) {
  const u32 pairs[4] = {scales.x, scales.y, scales.z, scales.w};
  float y[8];
#pragma unroll
  for (int i = 0; i < 8; i++) y[i] = x[i] * Half::half_of(pairs[i / 2], i % 2);
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1 : 1;
    float across[8];
#pragma unroll
    for (int i = 0; i < 8; i++) across[i] = fmaf(sign, y[i], __shfl_xor_sync(~0u, y[i], distance));
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] = across[i ^ distance] + (i & distance ? -across[i] : across[i]);
  }
  return Octet::of([&](int i) { return y[i] * 0.125f; });
}

#if TO_INT8
// int8 has no code for NaN, so the peak keeps it, and hands it to the scale.
inline float larger(float a, float b) { return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b))); }
inline float scale_for(float peak, float) { return peak / 127 + 1e-30f; }
// Adding 1.5 * 2^23 rounds, and leaves the integer in the lowest bits.
inline u32 codes_x2(float low, float high) {
  return __byte_perm(__float_as_uint(low + 0x1.8p23f), __float_as_uint(high + 0x1.8p23f), 0x40) & 0xffff;
}
#elif QUANTIZES
constexpr float FP8_MAX = 448, MIN_SCALE = 1 / (FP8_MAX * 512);  // FBGEMM's

inline float larger(float a, float b) { return fmaxf(a, b); }
inline float scale_for(float peak, float limit) { return fmaxf(fminf(peak, limit) / FP8_MAX, MIN_SCALE); }
inline u32 codes_x2(float low, float high) { return e4m3_x2(low, high); }
#endif

#if QUANTIZES
// Two lanes hold a run of 16 columns, and trade halves, so that it leaves as the GEMM's lanes hold their weights:
// 0 1 8 9 2 3 10 11...
inline uint2 quantized(const Octet& x, float factor) {
  auto two = [&](int i) { return codes_x2(x[i] * factor, x[i + 1] * factor); };
  const bool is_right = threadIdx.x % 2;
  const u32 low = two(0) | two(2) << 16, high = two(4) | two(6) << 16;
  const u32 traded = __shfl_xor_sync(~0u, is_right ? low : high, 1);
  const u32 left = is_right ? traded : low, right = is_right ? high : traded;
  return {__byte_perm(left, right, 0x5410), __byte_perm(left, right, 0x7632)};
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) prologue(const __grid_constant__ Prologue p) {
  extern __shared__ __align__(128) uint4 staged[];
  __shared__ __align__(16) float squares_by_warp[THREADS / 32];
  let_next_kernel_start();
  const i64 token = blockIdx.x;
  // Several blocks share a token only where no pass needs all of it.
  auto for_each_vector = [&](int width, auto work) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
      if (const int index = (blockIdx.y * VECTORS + v) * THREADS + threadIdx.x; index < width) work(v, index);
  };

  Octet weights[VECTORS] = {};
  uint4 column_scales[VECTORS] = {}, sources[VECTORS];
  if (NORMS) for_each_vector(p.x_width, [&](int v, int index) { weights[v] = p.weights[index]; });
  auto load_scales = [&](int v, int index) { column_scales[v] = p.column_scales[index]; };
  if (ROTATES && VECTORS <= 2) for_each_vector(p.x_width, load_scales);  // more would spill while they wait
  if (GATHERS) for_each_vector(p.out_width, [&](int v, int index) { sources[v] = p.sources[index]; });
  wait_for_previous_kernel();
  Octet x[VECTORS] = {}, other[VECTORS] = {};
  for_each_vector(p.x_width, [&](int v, int index) {
    x[v] = p.x[token * p.x_stride + index];
    if (GATE >= 0 || (NORMS && p.other)) other[v] = p.other[token * p.other_stride + index];
  });

  if (GATE >= 0) for_each_vector(p.x_width, [&](int v, int) { x[v] = gated(x[v], other[v], GATE); });
  if (NORMS) {
    auto sum = [&](int v, int i) { return x[v][i] + other[v][i]; };  // not rounded, as in vLLM's own norm
    float squares = 0;
    for_each_vector(p.x_width, [&](int v, int index) {
      if (p.other) p.sums[token * p.x_width + index] = Octet::of([&](int i) { return sum(v, i); });
#pragma unroll
      for (int i = 0; i < 8; i++) squares += sum(v, i) * sum(v, i);
    });
#pragma unroll
    for (int distance = 16; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
    squares = over_warps(squares, squares_by_warp, [](float a, float b) { return a + b; });
    const float factor = rsqrtf(__fdividef(squares, 8 * p.x_width) + p.epsilon);
    for_each_vector(p.x_width, [&](int v, int) {
      x[v] = Octet::of([&](int i) { return sum(v, i) * factor * (weights[v][i] + p.weight_offset); });
    });
  }
  if (KEEPS_STEP) for_each_vector(p.x_width, [&](int v, int index) { p.step_out[token * p.x_width + index] = x[v]; });
  if (ROTATES && VECTORS > 2) for_each_vector(p.x_width, load_scales);
  if (ROTATES)
#pragma unroll
    for (int v = 0; v < VECTORS; v++) x[v] = rotated(x[v], column_scales[v]);
  if (GATHERS) {
    for_each_vector(p.x_width + 1, [&](int v, int index) { (Octet&)staged[index] = x[v]; });
    __syncthreads();
    for_each_vector(p.out_width, [&](int v, int) {
      const uint4 gathered = gather_x8(staged, sources[v]);
      x[v] = (const Octet&)gathered;
    });
  }

#if QUANTIZES
  __shared__ __align__(16) float peaks_by_warp[THREADS / 32];
  float peak = 0;
  for_each_vector(p.out_width, [&](int v, int) {
#pragma unroll
    for (int i = 0; i < 8; i++) peak = larger(peak, fabsf(x[v][i]));
  });
  peak = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(peak)));  // their bits are in the same order
  peak = over_warps(peak, peaks_by_warp, [](float a, float b) { return larger(a, b); });
  const float scale = scale_for(peak, p.limit), factor = 1 / scale;
  if (threadIdx.x == 0) p.scales[token] = scale;
  uint2 codes[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; v++) codes[v] = quantized(x[v], factor);
  for_each_vector(p.out_width, [&](int v, int index) { ((uint2*)p.out)[token * p.out_width + index] = codes[v]; });
#else
  for_each_vector(p.out_width, [&](int v, int index) { ((Octet*)p.out)[token * p.out_width + index] = x[v]; });
#endif
}
