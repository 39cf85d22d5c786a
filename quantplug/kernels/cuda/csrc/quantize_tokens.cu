// Quantizes each token to E4M3 as FBGEMM does, in the column order of the packed weight. For SM89 and up.
// A block does one token, and a thread keeps up to FRAGMENTS runs of 16 columns in registers between the passes.
#include "async.cuh"

// fp8.py mirrors this struct. Widths and strides count vectors of 8 activations, or of 16 codes.
struct Tokens {
  const Octet* x;
  uint4* codes;
  float* scales;
  i64 x_stride;
  int x_width, codes_width;
  float limit;
};

constexpr float LARGEST = 448, LEAST_SCALE = 1 / (LARGEST * 512);

struct Fragment {
  Octet left, right;

  static Fragment load(const Octet* x, int index, int width) {
    return {2 * index < width ? x[2 * index] : Octet{}, 2 * index + 1 < width ? x[2 * index + 1] : Octet{}};
  }

  float peak() const {
    float most = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) most = fmaxf(most, fmaxf(fabsf(left[i]), fabsf(right[i])));
    return most;
  }

  uint4 quantized(float factor) const {
    auto two = [&](const Octet& from, int i) {
      u16 codes;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(from[i + 1] * factor), "f"(from[i] * factor));
      return u32(codes);
    };
    auto four = [&](int t) { return two(left, 2 * t) | two(right, 2 * t) << 16; };
    return {four(0), four(1), four(2), four(3)};
  }
};

extern "C" __global__ void __launch_bounds__(512) quantize_tokens(const __grid_constant__ Tokens t) {
  __shared__ float peaks[32];
  const Octet* x = t.x + blockIdx.x * t.x_stride;
  const int lane = threadIdx.x % 32, past_kept = threadIdx.x + FRAGMENTS * blockDim.x;
  wait_for_previous_kernel();
  Fragment kept[FRAGMENTS];
#pragma unroll
  for (int i = 0; i < FRAGMENTS; i++) kept[i] = Fragment::load(x, threadIdx.x + i * blockDim.x, t.x_width);
  float peak = 0;
#pragma unroll
  for (int i = 0; i < FRAGMENTS; i++) peak = fmaxf(peak, kept[i].peak());
  for (int i = past_kept; i < t.codes_width; i += blockDim.x)
    peak = fmaxf(peak, Fragment::load(x, i, t.x_width).peak());

  // Floats that are not negative order as their bits do.
  auto over_warp = [](float value) { return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(value))); };
  peak = over_warp(peak);
  if (lane == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  peak = over_warp(lane < blockDim.x / 32 ? peaks[lane] : 0);
  const float scale = fmaxf(fminf(peak, t.limit) / LARGEST, LEAST_SCALE), factor = 1 / scale;
  if (threadIdx.x == 0) t.scales[blockIdx.x] = scale;

  uint4* codes = t.codes + i64(blockIdx.x) * t.codes_width;
#pragma unroll
  for (int i = 0; i < FRAGMENTS; i++)
    if (const int index = threadIdx.x + i * blockDim.x; index < t.codes_width) codes[index] = kept[i].quantized(factor);
  for (int i = past_kept; i < t.codes_width; i += blockDim.x)
    codes[i] = Fragment::load(x, i, t.x_width).quantized(factor);
}
