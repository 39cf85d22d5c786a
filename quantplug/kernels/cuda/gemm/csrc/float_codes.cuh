// How E4M3, E2M1 and NF4 codes are unpacked. A part of layout.cuh.
//
// `raw_x2` gives a register of the A operand, as `biased_x2` does for integers: the codes' values over 2^RAW_EXPONENT.
// The bits of E4M3 and E2M1 only move into a 16-bit float's fields, whose exponent has a larger bias.
#pragma once

// Byte n of the result is the byte of `low` and `high` that field n of `fields` names. A field's top bit asks for
// that byte's sign instead.
inline u32 permute_bytes(u32 low, u32 high, u32 fields) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(fields));
  return bytes;
}

inline u32 times_power_of_two_x2(u32 pair, int exponent) {
  return exponent ? Unpacked::fma_x2(pair, power_of_two_x2(exponent), SIGN_X2) : pair;
}

#if FP8
constexpr int RAW_EXPONENT = Unpacked::EXPONENT_BIAS - 7;

inline u32 raw_x2(const LaneCodes& codes, int index) {
  constexpr int SHIFT = Unpacked::MANTISSA - 3;
  const u32 sign_extended = permute_bytes(codes.words[index / 4 * 2 + index % 2], 0, index / 2 % 2 ? 0xb3a2 : 0x9180);
  return sign_extended << SHIFT & (SIGN_X2 | (0x7f << SHIFT) * BOTH_HALVES);
}
#elif E2M1
constexpr int RAW_EXPONENT = Unpacked::EXPONENT_BIAS - 1;

// Each half of a word holds four codes, a letter each, with the capital for its sign: ACDBdddaaabbbccc.
// In bfloat16, `a` is in place, and one shift brings both parts of `b` there.
inline u32 raw_x2(const LaneCodes& codes, int index) {
  constexpr int MAGNITUDE_AT[] = {6, 3, 0, 9}, SIGN_SHIFT[] = {0, 3, 1, 2}, TARGET = Unpacked::MANTISSA - 1;
  constexpr u32 MAGNITUDE_X2 = (7 << TARGET) * BOTH_HALVES;
  const u32 word = codes.words[index / 4];
  const int shift = TARGET - MAGNITUDE_AT[index % 4];
  if (shift == SIGN_SHIFT[index % 4]) return word << shift & (SIGN_X2 | MAGNITUDE_X2);
  return (shift < 0 ? word >> -shift : word << shift) & MAGNITUDE_X2 | word << SIGN_SHIFT[index % 4] & SIGN_X2;
}
#else
constexpr int RAW_EXPONENT = 0;

// NF4 is looked up in registers, four codes and one byte of their values at a time. A word's codes are in the order
// of the operand. VALUE_BYTES holds the 16 values' low bytes, then their high bytes.
inline u32 look_up_x2(u32 word, int pair) {
  constexpr u32 TABLE[] = {VALUE_BYTES};
  const u32 fields = (word & 0x77777777) >> 16 * (pair / 2);
  const u32 is_upper = permute_bytes(word << 4, word, pair / 2 ? 0xfbea : 0xd9c8);  // each code's top bit, as a byte
  auto look_up = [&](u32 a, u32 b, u32 c, u32 d) {
    const u32 zero = threadIdx.y;  // keeps a and c in registers; constants would be copied there before every use
    return permute_bytes(a + zero, b, fields) & ~is_upper | permute_bytes(c + zero, d, fields) & is_upper;
  };
  const u32 low = look_up(TABLE[0], TABLE[1], TABLE[2], TABLE[3]);
  return permute_bytes(low, look_up(TABLE[4], TABLE[5], TABLE[6], TABLE[7]), pair % 2 ? 0x7362 : 0x5140);
}

// That alone is bound by the integer units. So every other word goes by shuffle, to the lane that holds each value.
inline u32 raw_x2(const LaneCodes& codes, int index) {
  const u32 word = codes.words[index / 4];
  if (index / 4 % 2) return look_up_x2(word, index % 4);
  const u32 own = look_up_x2(threadIdx.x % 16, 0) & 0xffff;
  auto value = [&](int code) { return __shfl_sync(~0u, own, word >> 4 * code, 16); };
  return value(index % 4 * 2) + value(index % 4 * 2 + 1) * 0x10000;
}
#endif

// The values themselves.
inline u32 codes_x2(const LaneCodes& codes, int index) {
  return times_power_of_two_x2(raw_x2(codes, index), RAW_EXPONENT);
}

// A group's scale makes up for RAW_EXPONENT in the same multiplication. Beside E2M1, a scale of 448 has room for only
// a part of it, and the sums get the rest.
constexpr int SCALE_EXPONENT = E2M1 ? Unpacked::EXPONENT_BIAS - 8 : RAW_EXPONENT;
constexpr float SUM_SCALE = FP8_X ? 1 : power_of_two(RAW_EXPONENT - SCALE_EXPONENT);
