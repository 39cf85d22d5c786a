// out[token, j] = x[token, sources[j]]. A thread writes up to VECTORS vectors of 8 values.
#include "gather.cuh"

// prologue.py mirrors this struct. Widths count vectors of 8 values.
struct Gather {
  const uint4* x;
  const uint4* sources;
  uint4* out;
  i64 x_stride;
  int x_width, out_width;
};

extern "C" __global__ void __maxnreg__(32) gather(const __grid_constant__ Gather g) {
  extern __shared__ __align__(128) uint4 staged[];
  let_next_kernel_start();
  const int first = blockIdx.y * THREADS + threadIdx.x, stride = gridDim.y * THREADS;
  uint4 sources[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; v++)
    if (first + v * stride < g.out_width) sources[v] = g.sources[first + v * stride];
  wait_for_previous_kernel();
  stage_token(staged, g.x + blockIdx.x * g.x_stride, g.x_width);

  uint4* out = g.out + i64(blockIdx.x) * g.out_width + first;
#pragma unroll
  for (int v = 0; v < VECTORS; v++)
    if (first + v * stride < g.out_width) out[v * stride] = gather_x8(staged, sources[v]);
}
