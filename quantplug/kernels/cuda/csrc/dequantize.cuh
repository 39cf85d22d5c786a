// Turns a lane's codes of one group into 16-bit weights: (code - whole) * scale + rest, where `whole` is the
// zero-point rounded. Within the range of the codes the difference is exact, so a weight near zero stays near zero.
#pragma once
#include "layout.cuh"

#if FP8
// With one scale a row, the sums are scaled instead, and the weights stay exact.
struct Dequantizer {
  void set(const LaneGroup&) {}
  u32 weights_x2(const LaneCodes& codes, int index) const { return codes_x2(codes, index); }
};
#else
// Each member holds the upper row's value in its low half, and the lower row's in its high half.
struct Dequantizer {
  u32 centerings, scales, rests;

  void set(const LaneGroup& group) {
    scales = as_x2(group.scales);
    set_zeros(group.zeros, group.scales);
  }

  u32 weights_x2(const LaneCodes& codes, int index) const {
    const int row = index % 2;
    const u32 centered = add_x2(biased_x2(codes, index), splat_half(centerings, row));
    const u32 rest = ZERO_POINT == FLOAT ? splat_half(rests, row) : SIGN_X2;
    return Activation::fma_x2(centered, splat_half(scales, row), rest);
  }

  static u32 as_x2(RowPair<Activation> pair) { return *(const u32*)&pair; }
  template <typename T>
  static u32 as_x2(RowPair<T> pair) {
    return Activation::x2(to_float(pair.row[0]), to_float(pair.row[1]));
  }

  template <typename Scale>
  void set_zeros(RowPair<u8> zeros, RowPair<Scale>) {
    centerings = centering_x2(zeros.row[0], 0) & 0xffff | centering_x2(zeros.row[1], 1) & 0xffff0000;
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
    centerings = Activation::x2(centering[0], centering[1]);
    rests = Activation::x2(rest[0], rest[1]);
  }

  // The usual kind of float zero-point, both rows at once. Adding the bias is what rounds it.
  void set_zeros(RowPair<Activation> zero_pair, RowPair<Activation>) {
    const u32 zeros = as_x2(zero_pair), minus_one = SIGN_X2 | ONE_X2;
    constexpr u32 minus_bias = minus_code_bias_x2(0) & 0xffff | minus_code_bias_x2(1) & 0xffff0000;
    centerings = Activation::fma_x2(zeros, minus_one, minus_bias);
    const u32 wholes = Activation::fma_x2(centerings, minus_one, minus_bias);
    rests = Activation::fma_x2(Activation::fma_x2(zeros, minus_one, wholes), scales, SIGN_X2);
  }
};
#endif
