// How integer codes are unpacked. A part of layout.cuh.
#pragma once

// A code masked into the mantissa of a power of two reads as the float `code + bias`, so one
// instruction turns two codes into two floats. Where the mantissa has room, the lower row's code stays just
// above the upper row's, under a smaller power of two, and the two rows share one shift.
constexpr bool FITS_MANTISSA = BITS <= Unpacked::MANTISSA;
constexpr int code_position(int row) { return 2 * BITS <= Unpacked::MANTISSA ? row * BITS : 0; }
constexpr float code_bias(int row) {
  return FITS_MANTISSA ? 1 << (Unpacked::MANTISSA - code_position(row)) : -MIDDLE_CODE;
}

constexpr u32 minus_code_bias_x2(int row) {
  if (!FITS_MANTISSA) return power_of_two_x2(BITS - 1);
  return SIGN_X2 | power_of_two_x2(Unpacked::MANTISSA - code_position(row));
}

// (word & mask) ^ base. The compiler spends two instructions on this when both are constants.
inline u32 mask_into(u32 word, u32 mask, u32 base) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(base));
  return word;
}

// `index` stands for register `index % 4` of the A operand of 16-column fragment `index / 4`, and must be known at
// compile time. This is the word in which its two codes begin, shifted so that they begin at bit `position` of a half.
inline u32 aligned_word(const LaneCodes& codes, int index, int position) {
  const u32 word = codes.words[index * BITS / 16];
  const int offset = index * BITS % 16;
  return offset >= position ? word >> (offset - position) : word << (position - offset);
}

// Two codes at bit `position` of the halves of `base`.
inline u32 placed_x2(const LaneCodes& codes, int index, int position, u32 base) {
  const int word = index * BITS / 16, offset = index * BITS % 16;
  const int here = offset + BITS <= 16 ? BITS : 16 - offset;
  const u32 mask = (LARGEST_CODE << position) * BOTH_HALVES, mask_here = (((1 << here) - 1) << position) * BOTH_HALVES;
  const u32 pair = mask_into(aligned_word(codes, index, position), mask_here, base);
  return here == BITS ? pair : mask_into(codes.words[word + 1] << (here + position), mask ^ mask_here, pair);
}

// Two codes as `code + code_bias(index % 2)`.
inline u32 biased_x2(const LaneCodes& codes, int index) {
  const int position = code_position(index % 2);
  const u32 base = power_of_two_x2(Unpacked::MANTISSA - position);
  if (FITS_MANTISSA) return placed_x2(codes, index, position, base);
  // 8 bits in bfloat16: 128 + the low 7 bits, less 256 or 128 as the top bit flips the exponent.
  const u32 aligned = aligned_word(codes, index, position);
  const u32 top = mask_into(aligned, 0x80 * BOTH_HALVES, SIGN_X2 | power_of_two_x2(8));
  return add_x2(mask_into(aligned, 0x7f * BOTH_HALVES, base), top);
}

// What to add to `biased_x2` to get exactly `code - zero`, for a whole zero-point in the range of the codes.
inline u32 centering_x2(u8 zero, int row) {
  if (!FITS_MANTISSA) return splat_x2(-code_bias(row) - to_float(zero));
  return zero * (BOTH_HALVES << code_position(row)) + minus_code_bias_x2(row);
}

// Registers `index` and `index + 2` as four signed bytes, for symmetric codes whose width divides 8.
inline u32 int8_x4(const LaneCodes& codes, int index) {
  constexpr u32 ALL_BYTES = 0x01010101;
  const int low = index * BITS, high = low + 2 * BITS;  // their first bits
  const u32 bytes = __byte_perm(codes.words[low / 16] >> low % 8, codes.words[high / 16] >> high % 8,
                                0x6420 + low / 8 % 2 * 0x11 + high / 8 % 2 * 0x1100);
  return ((bytes & LARGEST_CODE * ALL_BYTES) + (0x80 - MIDDLE_CODE) * ALL_BYTES) ^ 0x80 * ALL_BYTES;
}

inline u32 codes_x2(const LaneCodes& codes, int index) {
  return add_x2(biased_x2(codes, index), centering_x2(u8(0), index % 2));
}
