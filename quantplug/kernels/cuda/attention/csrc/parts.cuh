// What decode.cu hands to merge.cu: the attention of each query over parts of its request.
#pragma once
#include "cache.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr float NO_SCORE = -3e38f;  // finite, so that the difference of two is 0

inline float power_of_2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Some tokens' values, still transformed, each times the weight `2^(score - top)`; and the sum of those weights.
struct alignas(16) Part {
  float sums[HEAD_SIZE];
  float top, weight;
};

// A `Part` in the registers of a warp.
struct HeldPart {
  using Sums = Vector<HEAD_SIZE / 32>;

  Sums sums = {};
  float top = NO_SCORE, weight = 0;

  static HeldPart load(const Part& part) { return {Sums::load(part.sums), part.top, part.weight}; }
  void store(Part& part) const {
    sums.store(part.sums);
    if (Sums::lane() != 0) return;
    part.top = top;
    part.weight = weight;
  }

  // Adds the parts `part(0)` to `part(count - 1)`. Several loads are under way at once.
  template <typename Find>
  void add(int count, Find part) {
    constexpr int AT_ONCE = 4;
#pragma unroll 1
    for (int done = 0; done < count; done += AT_ONCE) {
      HeldPart others[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
        if (done + i < count) others[i] = load(part(done + i));
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) add(others[i]);
    }
  }

  void add(const HeldPart& other) {
    const float new_top = fmaxf(top, other.top);
    const float own_factor = power_of_2(top - new_top), other_factor = power_of_2(other.top - new_top);
    sums = Sums::of([&](int i) { return sums[i] * own_factor + other.sums[i] * other_factor; });
    weight = weight * own_factor + other.weight * other_factor;
    top = new_top;
  }
};

// The workers that have a part of a request.
struct alignas(8) Span {
  int first, count;
};

// arguments.py mirrors this struct.
struct Decode {
  Rows queries, out;
  Part* parts;  // [workers + requests][KV heads][max_queries * group]
  Span* spans;  // [requests]
  const float* sinks;
  int group;  // query heads for each KV head
  int max_queries, window;
  int ways;  // warps that merge one query's parts
  float scale, softcap;

  // A KV head's queries are numbered `token * group + head in the group`. Workers take the requests in order, so no
  // two pairs of a worker and a request that meet have the same sum.
  Part& part(int worker, int request, int heads, int head, int query) const {
    return parts[(i64(worker + request) * heads + head) * (max_queries * group) + query];
  }
};
