// Turns a lane's codes of one group into 16-bit weights.
#pragma once
#include "layout.cuh"

inline u32 as_x2(RowPair<Unpacked> pair) { return *(const u32*)&pair; }
template <typename T>
inline u32 as_x2(RowPair<T> pair) {
  return Unpacked::x2(to_float(pair.row[0]), to_float(pair.row[1]));
}

#if FP8_BY_ROW
// With one scale a row, the sums are scaled instead, and the weights stay exact.
struct Dequantizer {
  void set(const LaneGroup&) {}
  u32 weights_x2(const LaneCodes& codes, int index) const { return codes_x2(codes, index); }
};
#elif !INTEGERS
// The weights over SUM_SCALE. For FP4 they are exact.
struct Dequantizer {
  u32 scales;  // the upper row's in the low half

  void set(const LaneGroup& group) { set_scales(group.scales); }

  // The weights themselves, times a factor a row, which brings them into the range of E4M3.
  void set(const LaneGroup& group, const float (&factors)[2]) {
    auto scale = [&](int row) { return group.scale(row) * (factors[row] * power_of_two(RAW_EXPONENT)); };
    scales = Unpacked::x2(scale(0), scale(1));
  }

  u32 weights_x2(const LaneCodes& codes, int index) const {
    return Unpacked::fma_x2(raw_x2(codes, index), splat_half(scales, index % 2), SIGN_X2);
  }

  template <typename Scale>
  void set_scales(RowPair<Scale> pair) {
    constexpr float FACTOR = power_of_two(SCALE_EXPONENT);
    scales = Unpacked::x2(to_float(pair.row[0]) * FACTOR, to_float(pair.row[1]) * FACTOR);
  }

  // NVFP4 has a scale for every fragment, so both rows go at once.
  void set_scales(RowPair<E4M3> pair) {
    const u32 raw = permute_bytes(*(const u16*)&pair, 0, 0x4140) << (Unpacked::MANTISSA - 3);
    scales = times_power_of_two_x2(times_power_of_two_x2(raw, Unpacked::EXPONENT_BIAS - 7), SCALE_EXPONENT);
  }
};
#elif SUBNORMAL_CODES
// The low byte of a bfloat16 counts in steps of 2^-133, so a masked code is a float with no bias. With symmetric codes,
// one fma then gives `(code - zero) * scale`, rounded once. A scale has no room for all of 2^133, so these are the
// weights over SUM_SCALE. kernel.py refuses scales that would overflow.
constexpr int SUM_EXPONENT = 24, SCALE_EXPONENT = 133 - SUM_EXPONENT;
constexpr float SUM_SCALE = power_of_two(SUM_EXPONENT);

// Each member holds the upper row's value in its low half, and the lower row's in its high half.
struct Dequantizer {
  static constexpr int LOWER_POSITION = 2 * BITS <= 8 ? BITS : 0;  // above the upper row's code, to share its shift
  u32 centerings, scales, rests;

  void set(const LaneGroup& group) {
    constexpr u32 FACTORS =
        halves_of(power_of_two_x2(SCALE_EXPONENT), power_of_two_x2(SCALE_EXPONENT - LOWER_POSITION));
    constexpr u32 MINUS_MIDDLE = SIGN_X2 | power_of_two_x2(BITS - 1 - SUM_EXPONENT);
    scales = Unpacked::fma_x2(as_x2(group.scales), FACTORS, SIGN_X2);
    rests = Unpacked::fma_x2(as_x2(group.scales), MINUS_MIDDLE, SIGN_X2);
    centerings = SIGN_X2 | group.zeros.row[0] | group.zeros.row[1] << (16 + LOWER_POSITION);
  }

  u32 weights_x2(const LaneCodes& codes, int index) const {
    const int row = index % 2;
    const u32 raw = placed_x2(codes, index, row * LOWER_POSITION, 0);
    if (ZERO_POINT == SYMMETRIC) return Unpacked::fma_x2(raw, splat_half(scales, row), splat_half(rests, row));
    return Unpacked::fma_x2(add_x2(raw, splat_half(centerings, row)), splat_half(scales, row), SIGN_X2);
  }
};
#else
constexpr float SUM_SCALE = 1;

// (code - whole) * scale + rest, where `whole` is the zero-point rounded. Within the range of the codes the difference
// is exact, so a weight near zero stays near zero.
// Each member holds the upper row's value in its low half, and the lower row's in its high half.
struct Dequantizer {
  u32 centerings, scales, rests;

  void set(const LaneGroup& group) {
    scales = as_x2(group.scales);
    set_zeros(group.zeros, group.scales);
  }

  // The weights times a factor a row, which brings them into the range of E4M3.
  void set(const LaneGroup& group, const float (&factors)[2]) {
    scales = Unpacked::x2(group.scale(0) * factors[0], group.scale(1) * factors[1]);
    const u32 zeros = as_x2(group.zeros);
    if (ZERO_POINT == FLOAT) set_zeros((const RowPair<Unpacked>&)zeros, RowPair<Unpacked>{});
    else set_zeros(group.zeros, group.scales);
  }

  u32 weights_x2(const LaneCodes& codes, int index) const {
    const int row = index % 2;
    const u32 centered = add_x2(biased_x2(codes, index), splat_half(centerings, row));
    const u32 rest = ZERO_POINT == FLOAT ? splat_half(rests, row) : SIGN_X2;
    return Unpacked::fma_x2(centered, splat_half(scales, row), rest);
  }

  template <typename Scale>
  void set_zeros(RowPair<u8> zeros, RowPair<Scale>) {
    centerings = halves_of(centering_x2(zeros.row[0], 0), centering_x2(zeros.row[1], 1));
  }

  template <typename Zero, typename Scale>
  void set_zeros(RowPair<Zero> zeros, RowPair<Scale> stored_scales) {
    float centering[2], rest[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float zero = to_float(zeros.row[row]), whole = rintf(fminf(fmaxf(zero, 0), LARGEST_CODE));
      centering[row] = -code_bias(row) - whole;
      rest[row] = (whole - zero) * to_float(stored_scales.row[row]);
    }
    centerings = Unpacked::x2(centering[0], centering[1]);
    rests = Unpacked::x2(rest[0], rest[1]);
  }

  // The usual kind of float zero-point, both rows at once. Adding the bias is what rounds it.
  void set_zeros(RowPair<Unpacked> zero_pair, RowPair<Unpacked>) {
    const u32 zeros = as_x2(zero_pair), minus_one = SIGN_X2 | ONE_X2;
    constexpr u32 minus_bias = halves_of(minus_code_bias_x2(0), minus_code_bias_x2(1));
    centerings = Unpacked::fma_x2(zeros, minus_one, minus_bias);
    const u32 wholes = Unpacked::fma_x2(centerings, minus_one, minus_bias);
    rests = Unpacked::fma_x2(Unpacked::fma_x2(zeros, minus_one, wholes), scales, SIGN_X2);
  }
};
#endif

constexpr int FRAGMENT_PAIRS = FP8_X ? 8 : 4;  // a fragment is 32 columns of E4M3, or 16 of 16 bits

// The A operand of a step's fragment f. Call it for each in turn. In E4M3, a lane's four columns are two pairs that
// lie 8 apart, and prologue.cu orders x to match.
inline void unpack_fragment(u32 (&a)[4], int f, const LaneCodes& codes, const GroupTile& groups, int lane,
                            const float (&factors)[2], Dequantizer& dequantizer) {
#if INT8_X
#pragma unroll
  for (int i = 0; i < 4; i++) a[i] = int8_x4(codes, f * FRAGMENT_PAIRS + i / 2 * 4 + i % 2);
#else
  u32 pairs[FRAGMENT_PAIRS];
#pragma unroll
  for (int i = 0; i < FRAGMENT_PAIRS; i++) {
    const int index = f * FRAGMENT_PAIRS + i;
#if FP8_X && !FP8
    if (starts_group(index)) dequantizer.set(groups.groups[group_of(index)].of_lane(lane), factors);
#else
    if (starts_group(index)) dequantizer.set(groups.groups[group_of(index)].of_lane(lane));
#endif
    pairs[i] = dequantizer.weights_x2(codes, index);
  }
#pragma unroll
  for (int i = 0; i < 4; i++)
#if FP8_X
    a[i] = e4m3_x4(pairs[i / 2 * 4 + i % 2], pairs[i / 2 * 4 + i % 2 + 2]);
#else
    a[i] = pairs[i];
#endif
#endif
}
