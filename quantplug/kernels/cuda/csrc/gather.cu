// out[token, j] = x[token, sources[j]], or 0 where the source is past the end of x.
// A row goes through shared memory: scattered 2-byte reads from the L1 are ten times slower.
#include "async.cuh"

// launch.py mirrors this struct. Widths count vectors of 8 values.
struct Gather {
  const uint4* x;
  const uint4* sources;  // 16 bits each, at most 8 * x_width
  uint4* out;
  i64 x_stride;
  int x_width, out_width;
};

extern "C" __global__ void __maxnreg__(32) gather(const __grid_constant__ Gather g) {
  extern __shared__ __align__(128) uint4 row[];
  let_next_kernel_start();
  const int first = blockIdx.y * THREADS + threadIdx.x, stride = gridDim.y * THREADS;
  uint4 sources[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; v++)
    if (first + v * stride < g.out_width) sources[v] = g.sources[first + v * stride];
  if (threadIdx.x == 0) row[g.x_width] = {};
  wait_for_previous_kernel();
#pragma unroll 1
  for (int i = threadIdx.x; i < g.x_width; i += THREADS) copy_16(shared_address(row + i), g.x + blockIdx.x * g.x_stride + i);
  wait_for_copies();
  __syncthreads();

  const u16* values = (const u16*)row;
  auto two = [&](u32 pair) { return values[pair & 0xffff] | u32(values[pair >> 16]) << 16; };
  uint4* out = g.out + i64(blockIdx.x) * g.out_width + first;
#pragma unroll
  for (int v = 0; v < VECTORS; v++)
    if (first + v * stride < g.out_width)
      out[v * stride] = {two(sources[v].x), two(sources[v].y), two(sources[v].z), two(sources[v].w)};
}
