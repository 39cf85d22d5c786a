// A router's choice: each token's SLOTS largest logits, and their softmax. A warp does one token.
//
// Compile-time: LOGIT_TYPE, EXPERTS, SLOTS (at most 32), RENORMALIZES, WARPS.
#include "async.cuh"

// top_experts.py mirrors this struct.
struct Choice {
  const LOGIT_TYPE* logits;
  const bool* is_padding;  // by token; may be null. Such a token gets the id -1 in every slot
  int* expert_ids;
  float* weights;
  i64 logits_stride;
  int tokens;
};

constexpr u32 TAKEN = 0;  // less than the key of any logit

// Keys are in the order of their logits.
inline u32 key_of(float logit) {
  const u32 bits = __float_as_uint(logit + 0.0f);  // the sum turns -0 into 0
  return max(bits >> 31 ? ~bits : bits | 1u << 31, TAKEN + 1);
}
inline float logit_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

extern "C" __global__ void __launch_bounds__(32 * WARPS) top_experts(const __grid_constant__ Choice c) {
  constexpr int PER_LANE = (EXPERTS + 31) / 32;
  const int lane = threadIdx.x % 32;
  const i64 token = i64(blockIdx.x) * WARPS + threadIdx.x / 32;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= c.tokens) return;
  const bool is_padding = c.is_padding && c.is_padding[token];
  u32 keys[PER_LANE];
#pragma unroll
  for (int n = 0, expert = lane; n < PER_LANE; n++, expert += 32)
    keys[n] = expert < EXPERTS ? key_of(to_float(c.logits[token * c.logits_stride + expert])) : TAKEN;

  // Lane `slot` keeps that slot's choice. Of equal logits, the first wins.
  u32 own_key = TAKEN, own_expert = 0;
#pragma unroll
  for (int slot = 0; slot < SLOTS; slot++) {
    u32 lanes_key = TAKEN, lanes_expert = 0;
#pragma unroll
    for (int n = 0; n < PER_LANE; n++)
      if (keys[n] > lanes_key) lanes_key = keys[n], lanes_expert = 32 * n + lane;
    const u32 key = __reduce_max_sync(~0u, lanes_key);
    const u32 expert = __reduce_min_sync(~0u, lanes_key == key ? lanes_expert : ~0u);
#pragma unroll
    for (int n = 0; n < PER_LANE; n++)
      if (expert == 32 * n + lane) keys[n] = TAKEN;
    if (lane == slot) own_key = key, own_expert = expert;
  }

  const float peak = logit_of(__shfl_sync(~0u, own_key, 0));
  auto share = [&](u32 key) { return key == TAKEN ? 0 : __expf(logit_of(key) - peak); };
  float sum = share(own_key);
  if (!RENORMALIZES)
#pragma unroll
    for (int n = 0; n < PER_LANE; n++) sum += share(keys[n]);
#pragma unroll
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (lane >= SLOTS) return;
  c.expert_ids[token * SLOTS + lane] = is_padding ? -1 : int(own_expert);
  c.weights[token * SLOTS + lane] = share(own_key) / sum;
}
