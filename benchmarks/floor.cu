// Reads its bytes once and does nothing else: the floor for any GEMM that streams its weights.
struct Read {
  const uint4* bytes;
  unsigned* out;
  long long vectors;
};

extern "C" __global__ void __launch_bounds__(512) read_floor(const Read read) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  const long long stride = gridDim.x * blockDim.x;
  unsigned mixed = 0;
  bool first = true;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < read.vectors; i += 8 * stride) {
    uint4 v[8] = {};
#pragma unroll
    for (int j = 0; j < 8; j++)
      if (i + j * stride < read.vectors)
        asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(v[j].x), "=r"(v[j].y), "=r"(v[j].z), "=r"(v[j].w) : "l"(read.bytes + i + j * stride));
#if __CUDA_ARCH__ >= 900
    // As a GEMM may: the first loads go out before the previous kernel has ended.
    if (first) asm volatile("griddepcontrol.wait;" ::: "memory");
    first = false;
#endif
#pragma unroll
    for (int j = 0; j < 8; j++) mixed ^= v[j].x ^ v[j].y ^ v[j].z ^ v[j].w;
  }
  if (mixed == 0x12345679) *read.out = mixed;  // keeps the loads alive
}
