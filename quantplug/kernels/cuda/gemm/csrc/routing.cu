// What surrounds the GEMMs of a stack of experts. A pair is a token and one of its slots. The GEMMs see the pairs
// sorted by expert; the order within an expert varies, which changes no result.
//
// A GEMM reads the blocks before it waits, and `combine` reads the positions so. The kernels that come just before a
// GEMM therefore let it start only once they have waited themselves.
//
// Copying the tokens and gating in launches of their own takes no longer than doing both inside the first GEMM, whose
// tensor cores then stand still.
//
// moe.py mirrors the structs, whose widths and strides count vectors of 8 values.
#include "activations.cuh"
#include "gather.cuh"

struct Sorting {
  const int* expert_ids;  // by pair; one that names no expert is left out
  int* positions;         // by pair; -1 if left out
  int4* blocks;           // as TokenBlock in layout.cuh
  int pairs, experts, block_tokens, most_blocks;
};

// The block calls `store(i, load(i))` for each i below `count`. A thread has several loads in flight.
template <int AT_ONCE, typename Load, typename Store>
inline void for_each_loaded(int count, Load load, Store store) {
  for (int first = threadIdx.x; first < count; first += AT_ONCE * blockDim.x) {
    decltype(load(0)) values[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++)
      if (const int i = first + n * blockDim.x; i < count) values[n] = load(i);
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++)
      if (const int i = first + n * blockDim.x; i < count) store(i, values[n]);
  }
}

// One block, with at least a thread an expert.
extern "C" __global__ void __launch_bounds__(1024) sort_pairs(const __grid_constant__ Sorting s) {
  __shared__ int counts[1024];
  __shared__ u64 warp_totals[32];
  const int expert = threadIdx.x, lane = threadIdx.x % 32;
  let_next_kernel_start();
  counts[expert] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  auto id_of = [&](int pair) { return u32(s.expert_ids[pair]); };
  for_each_loaded<8>(s.pairs, id_of, [&](int, u32 id) { if (id < s.experts) atomicAdd(&counts[id], 1); });
  __syncthreads();

  // One scan sums the pairs in the low half, and the blocks in the high half.
  const int count = counts[expert], blocks = (count + s.block_tokens - 1) / s.block_tokens;
  const u64 own = u64(blocks) << 32 | count;
  u64 through = own, all = 0;
  for (int distance = 1; distance < 32; distance *= 2) {
    const u64 earlier = __shfl_up_sync(~0u, through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == 31) warp_totals[expert / 32] = through;
  __syncthreads();
  for (int warp = 0; 32 * warp < s.experts; warp++) {
    all += warp_totals[warp];
    if (warp < expert / 32) through += warp_totals[warp];
  }
  const int first_pair = u32(through - own), first_block = (through - own) >> 32, all_blocks = all >> 32;
  counts[expert] = first_pair;
  for (int block = 0, done = 0; block < blocks; block++, done += s.block_tokens)
    s.blocks[first_block + block] = {expert, first_pair + done, min(s.block_tokens, count - done), all_blocks};
  for (int block = all_blocks + threadIdx.x; block < s.most_blocks; block += blockDim.x) s.blocks[block] = {};
  __syncthreads();
  for_each_loaded<8>(s.pairs, id_of,
                     [&](int pair, u32 id) { s.positions[pair] = id < s.experts ? atomicAdd(&counts[id], 1) : -1; });
}

struct Dispatch {
  const uint4* x;
  const int* expert_ids;
  const int* positions;
  const uint4* sources;  // [experts, out_width], as in gather.cuh; only for `dispatch_reordered`
  uint4* out;
  const float* token_scales;  // if x is quantized; else null
  float* sorted_scales;
  i64 x_stride;
  int x_width, out_width;
  int slots;  // the pairs of a row of x, or 0 if x is sorted already
};

// A block copies one token to the sorted places of all its pairs. With a block for each pair, a prompt would be bound
// by the rate at which blocks start.
extern "C" __global__ void __launch_bounds__(1024) dispatch(const __grid_constant__ Dispatch d) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int token = blockIdx.x;
  auto for_each_position = [&](auto store) {
#pragma unroll 8
    for (int slot = 0; slot < d.slots; slot++)
      if (const int position = d.positions[token * d.slots + slot]; position >= 0) store(position);
  };
  const uint4* x = d.x + token * d.x_stride;
  const float scale = d.token_scales ? d.token_scales[token] : 0;
  for (int i = threadIdx.x; i < d.out_width; i += blockDim.x) {
    const uint4 vector = x[i];
    for_each_position([&](int position) { d.out[i64(position) * d.out_width + i] = vector; });
  }
  if (d.token_scales && threadIdx.x == 0) for_each_position([&](int position) { d.sorted_scales[position] = scale; });
}

// A block copies one pair's input to its sorted place, in its expert's order of columns.
extern "C" __global__ void dispatch_reordered(const __grid_constant__ Dispatch d) {
  extern __shared__ __align__(128) uint4 staged[];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int pair = blockIdx.x, position = d.positions[pair];
  if (position < 0) return;
  const int token = d.slots ? pair / d.slots : position;
  uint4* out = d.out + i64(position) * d.out_width;
  stage_token(staged, d.x + token * d.x_stride, d.x_width);
  for (int i = threadIdx.x; i < d.out_width; i += blockDim.x)
    out[i] = gather_x8(staged, d.sources[i64(d.expert_ids[pair]) * d.out_width + i]);
}

struct Gating {
  const Octet *gate, *up;
  Octet* out;
  int stride, width, vectors, activation;
};

extern "C" __global__ void gate(const __grid_constant__ Gating g) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= g.vectors) return;
  const i64 from = i64(index / g.width) * g.stride + index % g.width;
  const Octet gate = g.gate[from], up = g.up[from];
  g.out[index] = gated(gate, up, g.activation);
}

struct Combining {
  const Octet* rows;
  const int* positions;   // null if the rows are in the order of the pairs
  const int* expert_ids;  // which then tell the pairs that have no row
  const float* weights;   // by pair; may be null
  Octet* y;
  int slots, width, experts;
};

// Each token's sum over its slots, in fp32 and in their order.
extern "C" __global__ void combine(const __grid_constant__ Combining c) {
  constexpr int AT_ONCE = 8;  // slots, whose loads are all under way together
  let_next_kernel_start();
  const int token = blockIdx.x, index = blockIdx.y * blockDim.x + threadIdx.x;
  if (index >= c.width) return;
  float sums[8] = {};
#pragma unroll 1
  for (int first = token * c.slots, end = first + c.slots; first < end; first += AT_ONCE) {
    int entries[AT_ONCE];
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++)
      entries[n] = first + n < end ? load_past_l1((c.positions ? c.positions : c.expert_ids) + first + n) : -1;
    wait_for_previous_kernel();
    float weights[AT_ONCE] = {};
    Octet values[AT_ONCE] = {};
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++) {
      const int position = c.positions ? entries[n] : u32(entries[n]) < c.experts ? first + n : -1;
      if (position >= 0) weights[n] = c.weights ? c.weights[first + n] : 1;
      if (position >= 0) values[n] = c.rows[i64(position) * c.width + index];
    }
#pragma unroll
    for (int n = 0; n < AT_ONCE; n++)
#pragma unroll
      for (int i = 0; i < 8; i++) sums[i] += weights[n] * values[n][i];
  }
  c.y[i64(token) * c.width + index] = Octet::of([&](int i) { return sums[i]; });
}
