// One warp's attention over some pages, for TILES tiles of 8 queries. Compile-time: TILES, SOFTCAP.
//
// The codes are the A operands of `mma`, and the queries or the weights are B. A masked nibble is a subnormal float16,
// so unpacking 8 codes takes one shift and four masks. With `g = lane / 4` and `t = lane % 4`, a lane has the scores
// of tokens g and g + 8 for queries 2t and 2t + 1 of each tile.
#pragma once
#include "mma.cuh"
#include "parts.cuh"

constexpr int QUERIES = 8 * TILES;
constexpr u32 LOW_NIBBLES = 0x000f000f, HIGH_NIBBLES = 0x00f000f0;
constexpr float LOW_UNIT = 0x1p24f, HIGH_UNIT = 0x1p20f;  // what turns such a float16 into its code

using QueryVector = Vector<16>;

// A transformed query, scaled to suit float16.
struct Query {
  Run<u32, 8> operands[QueryVector::LANES];
  // A key's score is `its scale * its product with the operands * per_code + its offset * per_offset`, in base 2.
  float per_code, per_offset;
  float of_mean;  // the score of the keys' mean. Softmax ignores it, so it counts only under a cap.
  int position;

  // With a cap, `scale` must make the score the `x` in `tanh = 1 - 2 / (2^x + 1)`.
  void fill(const QueryVector& raw, const QueryVector& gains, const float* means, float scale, int own_position) {
    const QueryVector x = QueryVector::of([&](int i) { return __fdividef(raw[i], gains[i]); }).rotated();
    const float unit = fmaxf(QueryVector::largest([&](int i) { return fabsf(x[i]); }), 0x1p-100f) * 0x1p-12f;
    const float per_unit = __fdividef(1, unit);
    Run<u32, 8> pairs;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int channel = i / 4 * 8 + i % 4;
      const float factor = i % 2 ? per_unit * (HIGH_UNIT / LOW_UNIT) : per_unit;
      pairs.numbers[i] = Half::x2(x[channel] * factor, x[channel + 4] * factor);
    }
    // The sum is of the rounded numbers, because an offset cancels most of the product with the codes.
    const float sum = QueryVector::sum([&](int i) {
      return Half::half_of(pairs.numbers[i / 2], i % 2) * (i / 2 % 2 ? LOW_UNIT / HIGH_UNIT : 1);
    });
    float mean_product = 0;
    if constexpr (SOFTCAP) {
      const QueryVector mean = QueryVector::load(means);
      mean_product = QueryVector::sum([&](int i) { return raw[i] * mean[i]; });
    }
    operands[QueryVector::lane()] = pairs;
    if (QueryVector::lane() != 0) return;
    per_code = unit * scale * LOW_UNIT;
    per_offset = unit * scale * sum;
    of_mean = mean_product * scale;
    position = own_position;
  }
};

inline u32 transposed_8x8(u32 pair) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

// These combine the lanes that have the same queries.
inline float largest_over_tokens(float x) {
#pragma unroll
  for (int step = 4; step < 32; step *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}
inline float sum_over_tokens(float x) {
#pragma unroll
  for (int step = 4; step < 32; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// The words of 64 channels for one of their four `mma`s: that of tokens 0 to 7, and that of tokens 8 to 15.
inline uint2 words_of_step(const uint4& codes, int step) {
  const int shift = step % 2 * 8;
  return {(step < 2 ? codes.x : codes.y) >> shift, (step < 2 ? codes.z : codes.w) >> shift};
}

inline float largest_value_scale(const Scales& scales) {
  return fmaxf(scale_in(scales.words[0][VALUE]), scale_in(scales.words[1][VALUE]));
}

// A lane's scores or weights. Entry `j` is its query `2t + j % 2` of tile `j / 2`.
constexpr int OWN_QUERIES = 2 * TILES;
using Scores = float[2][OWN_QUERIES];  // [token / 8][j]
inline int own_query(int j) { return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }

#define FOR_EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

class Softmax {
  // The sums are rescaled only when a weight, or a value's scale times `gain`, passes its limit. Their product must
  // fit float16.
  static constexpr float LOG2_WEIGHT_LIMIT = 6, SCALE_LIMIT = 0x1p9f;

  const int lane = threadIdx.x % 32;
  Run<u32, 8> operands[TILES][CHANNEL_TILES];
  float per_code[OWN_QUERIES], per_offset[OWN_QUERIES];
  float top[OWN_QUERIES], weight[OWN_QUERIES] = {};
  float code_sums[TILES][CHANNEL_TILES][4][4] = {};  // times `gain`. A lane has channels 8g to 8g + 7 of each 64.
  float offset_sums[OWN_QUERIES] = {};
  float gain = 0x1p60f;  // keeps tiny values from vanishing in float16

 public:
  explicit Softmax(const Query* queries) {
    FOR_EACH(tile, TILES) FOR_EACH(c, CHANNEL_TILES)
      operands[tile][c] = queries[8 * tile + lane / 4].operands[4 * c + lane % 4];
    FOR_EACH(j, OWN_QUERIES) {
      per_code[j] = queries[own_query(j)].per_code;
      per_offset[j] = queries[own_query(j)].per_offset;
      top[j] = NO_SCORE;
    }
  }

  // Sets `scores` to those of a page's keys, or adds those.
  template <bool ADDS>
  void score(const Page& page, const Scales& scales, Scores& scores) const {
    constexpr int CHAINS = TILES == 1 ? 2 : 1;  // An `mma` need not wait for one of another chain.
    float products[CHAINS][TILES][4] = {};
    FOR_EACH(c, CHANNEL_TILES) {
      const uint4 codes = page.codes[KEY][c][lane];
      FOR_EACH(step, 4) {
        const uint2 words = words_of_step(codes, step);
        const u32 a[4] = {words.x & LOW_NIBBLES, words.y & LOW_NIBBLES, words.x & HIGH_NIBBLES, words.y & HIGH_NIBBLES};
        FOR_EACH(tile, TILES) mma(products[step % CHAINS][tile], a, &operands[tile][c].numbers[2 * step]);
      }
    }
    FOR_EACH(half, 2) FOR_EACH(j, OWN_QUERIES) {
      float product = products[0][j / 2][2 * half + j % 2];
      if constexpr (CHAINS == 2) product += products[1][j / 2][2 * half + j % 2];
      const u32 word = scales.words[half][KEY];
      const float own = fmaf(product, scale_in(word) * per_code[j], offset_in(word) * per_offset[j]);
      scores[half][j] = ADDS ? scores[half][j] + own : own;
    }
  }

  // Turns scores into weights. No value that they will weigh has a scale above `value_scale`.
  void weigh(Scores& scores, float value_scale) {
    bool is_over = value_scale * gain > SCALE_LIMIT;
    FOR_EACH(j, OWN_QUERIES) is_over |= fmaxf(scores[0][j], scores[1][j]) - top[j] > LOG2_WEIGHT_LIMIT;
    if (__any_sync(ALL_LANES, is_over)) rescale(scores, value_scale);
    FOR_EACH(half, 2) FOR_EACH(j, OWN_QUERIES) {
      scores[half][j] = power_of_2(scores[half][j] - top[j]);
      weight[j] += scores[half][j];
    }
  }

  void add_values(const Page& page, const Scales& scales, const Scores& weights) {
    u32 b[TILES][2];
    FOR_EACH(half, 2) {
      const u32 word = scales.words[half][VALUE];
      const float scale = scale_in(word) * gain;
      FOR_EACH(j, OWN_QUERIES) offset_sums[j] = fmaf(weights[half][j], offset_in(word), offset_sums[j]);
      FOR_EACH(tile, TILES)
        b[tile][half] = transposed_8x8(Half::x2(weights[half][2 * tile] * scale, weights[half][2 * tile + 1] * scale));
    }
    FOR_EACH(c, CHANNEL_TILES) {
      const uint4 codes = page.codes[VALUE][c][lane];
      FOR_EACH(step, 4) {
        const uint2 words = words_of_step(codes, step);
        const u32 a[4] = {words.x & LOW_NIBBLES, words.x & HIGH_NIBBLES, words.y & LOW_NIBBLES, words.y & HIGH_NIBBLES};
        FOR_EACH(tile, TILES) mma(code_sums[tile][c][step], a, b[tile]);
      }
    }
  }

  // Stores the results of the first `count` queries.
  void store(Part* parts, int count) const {
    const float per_gain = __fdividef(1, gain);
    FOR_EACH(j, OWN_QUERIES) {
      const float total = sum_over_tokens(weight[j]), offset = sum_over_tokens(offset_sums[j]);
      if (own_query(j) >= count) continue;
      Part& part = parts[own_query(j)];
      FOR_EACH(c, CHANNEL_TILES) {
        Run<float, 8> sums;
        FOR_EACH(i, 8) {
          const float unit = per_gain * (i % 2 ? HIGH_UNIT : LOW_UNIT);
          sums.numbers[i] = fmaf(code_sums[j / 2][c][i / 2][i % 2 * 2 + j % 2], unit, offset);
        }
        ((Run<float, 8>*)part.sums)[8 * c + lane / 4] = sums;
      }
      if (lane >= 4) continue;
      part.top = top[j];
      part.weight = total;
    }
  }

 private:
  void rescale(const Scores& scores, float value_scale) {
    const float new_gain = fminf(gain, __fdividef(SCALE_LIMIT / 4, largest_over_tokens(value_scale)));
    const float gain_factor = __fdividef(new_gain, gain);
    gain = new_gain;
    FOR_EACH(j, OWN_QUERIES) {
      const float new_top = fmaxf(top[j], largest_over_tokens(fmaxf(scores[0][j], scores[1][j])));
      const float factor = power_of_2(top[j] - new_top);
      top[j] = new_top;
      weight[j] *= factor;
      offset_sums[j] *= factor;
      FOR_EACH(c, CHANNEL_TILES) FOR_EACH(i, 8) code_sums[j / 2][c][i / 2][i % 2 * 2 + j % 2] *= factor * gain_factor;
    }
  }
};
