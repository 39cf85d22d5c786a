// 16-bit floats with no CUDA header: NVRTC has none at hand.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// An `x2` is two such floats in one register, the first in the low half.
struct Half {
  static constexpr int MANTISSA = 10, EXPONENT_BIAS = 15;
  u16 bits;

  static u32 x2(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static float half_of(u32 pair, bool high) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(high ? pair >> 16 : pair)));
    return wide;
  }
  static u32 fma_x2(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

struct Bfloat {
  static constexpr int MANTISSA = 7, EXPONENT_BIAS = 127;
  u16 bits;

  static u32 x2(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static float half_of(u32 pair, bool high) { return __uint_as_float(high ? pair & 0xffff0000 : pair << 16); }
  static u32 fma_x2(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
};

// The scales of FP4. Neither is ever negative.
struct E4M3 {
  u8 bits;
};
struct E8M0 {
  u8 bits;
};

inline float to_float(float value) { return value; }
inline float to_float(Bfloat value) { return __uint_as_float(u32(value.bits) << 16); }
inline float to_float(Half value) { return Half::half_of(value.bits, false); }
inline float to_float(E4M3 value) { return __uint_as_float(u32(value.bits) << 20) * 0x1p120f; }
inline float to_float(E8M0 value) { return __uint_as_float(max(u32(value.bits) << 23, 1u << 22)); }
// Through the mantissa of 2^23: the conversion instruction runs at a quarter of the rate.
inline float to_float(u8 value) { return __uint_as_float(0x4b000000 | value) - 8388608.0f; }

using Activation = ACTIVATION_TYPE;

// Eight activations, as one vector. In pairs, or the compiler would give each a register of its own.
struct alignas(16) Octet {
  u32 pairs[4];

  float operator[](int i) const { return Activation::half_of(pairs[i / 2], i % 2); }
  template <typename Value>
  static Octet of(Value value) {
    auto two = [&](int i) { return Activation::x2(value(i), value(i + 1)); };
    return {{two(0), two(2), two(4), two(6)}};
  }
};

// These need SM89, where they are used.
inline u32 e4m3_x2(float low, float high) {
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}
// From two pairs of float16.
inline u32 e4m3_x4(u32 low, u32 high) {
  asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %0; cvt.rn.satfinite.e4m3x2.f16x2 b, %1;"
      "  mov.b32 %0, {a, b}; }" : "+r"(low) : "r"(high));
  return low;
}
