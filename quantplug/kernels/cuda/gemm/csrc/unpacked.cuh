// Arithmetic on pairs of unpacked weights.
#pragma once
#include "numbers.cuh"

// What weights are unpacked to. With FP8 activations they go on to E4M3, which only float16 converts to in pairs.
#if FP8_X
using Unpacked = Half;
#else
using Unpacked = Activation;
#endif

constexpr float power_of_two(int exponent) { return exponent ? 2 * power_of_two(exponent - 1) : 1; }

constexpr u32 BOTH_HALVES = 0x10001;
constexpr u32 power_of_two_x2(int exponent) {
  return ((Unpacked::EXPONENT_BIAS + exponent) << Unpacked::MANTISSA) * BOTH_HALVES;
}
constexpr u32 ONE_X2 = power_of_two_x2(0), SIGN_X2 = 0x8000 * BOTH_HALVES;

// The low half of one pair, and the high half of another.
constexpr u32 halves_of(u32 low, u32 high) { return low & 0xffff | high & 0xffff0000; }

// By fma, since bfloat16 has no add before SM90.
inline u32 add_x2(u32 a, u32 b) { return Unpacked::fma_x2(a, ONE_X2, b); }
inline u32 splat_x2(float value) { return Unpacked::x2(value, value); }
// One half of a pair in both halves. Spelled so, it costs nothing: the instruction that uses it picks the half.
inline u32 splat_half(u32 pair, int half) {
  if (half) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
  return pair;
}
