// Gathers the columns of x. `sources` gives the column for each position, or the width of x for padding.
// A token goes through shared memory: scattered 2-byte reads from the L1 are ten times slower.
#pragma once
#include "async.cuh"

// Called by the whole block. `width` counts vectors of 8 values; a vector of zeros follows them.
inline void stage_token(uint4* staged, const uint4* token, int width) {
#pragma unroll 1
  for (int i = threadIdx.x; i < width; i += blockDim.x) copy_16(shared_address(staged + i), token + i);
  if (threadIdx.x == 0) staged[width] = {};
  wait_for_copies();
  __syncthreads();
}

inline u32 gather_x2(const uint4* staged, u32 two_sources) {
  const u16* values = (const u16*)staged;
  return values[two_sources & 0xffff] | u32(values[two_sources >> 16]) << 16;
}

inline uint4 gather_x8(const uint4* staged, uint4 sources) {
  auto two = [&](u32 pair) { return gather_x2(staged, pair); };
  return {two(sources.x), two(sources.y), two(sources.z), two(sources.w)};
}
