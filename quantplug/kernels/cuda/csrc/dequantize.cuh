// Turns a lane's codes of one group into 16-bit weights: (code - whole) * scale + rest, where `whole` is the
// zero-point's nearest code. The difference is exact, so a weight near zero stays near zero.
#pragma once
#include "layout.cuh"

struct Dequantizer {
  u32 centering[2], scale[2], rest[2];

  void set(const LaneGroup& group) {
#pragma unroll
    for (int row = 0; row < 2; row++) scale[row] = splat_x2(group.scales.row[row]);
    set_zeros(group.zeros, group.scales);
  }

  u32 weights_x2(const LaneCodes& codes, int index) const {
    const int row = index % 2;
    return Activation::fma_x2(add_x2(biased_x2(codes, index), centering[row]), scale[row], rest[row]);
  }

  template <typename Zero, typename Scale>
  void set_zeros(RowPair<Zero> zeros, RowPair<Scale> scales) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float zero = to_float(zeros.row[row]), whole = rintf(fminf(fmaxf(zero, 0), LARGEST_CODE));
      centering[row] = ZERO_POINT == FLOAT ? centering_x2(whole, row) : centering_x2(zeros.row[row], row);
      rest[row] = ZERO_POINT == FLOAT ? splat_x2((whole - zero) * to_float(scales.row[row])) : SIGN_X2;
    }
  }

  // The usual kind of float zero-point, both rows at once. Adding the bias is what rounds it.
  void set_zeros(RowPair<Activation> zero_pair, RowPair<Activation> scale_pair) {
    const u32 zeros = *(const u32*)&zero_pair, scales = *(const u32*)&scale_pair;
    const u32 minus_bias = Activation::x2(-code_bias(0), -code_bias(1)), minus_one = SIGN_X2 | ONE_X2;
    const u32 clamped = Activation::clamp_x2(zeros, splat_x2(float(LARGEST_CODE)));
    const u32 centerings = Activation::fma_x2(clamped, minus_one, minus_bias);
    const u32 wholes = Activation::fma_x2(centerings, minus_one, minus_bias);
    const u32 rests = Activation::fma_x2(Activation::fma_x2(zeros, minus_one, wholes), scales, SIGN_X2);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      centering[row] = __byte_perm(centerings, 0, row ? 0x3232 : 0x1010);
      rest[row] = __byte_perm(rests, 0, row ? 0x3232 : 0x1010);
    }
  }
};
