// The activations of an MLP, in the order of FUSED_ACTIVATIONS in kernels/activations.py.
#pragma once
#include "numbers.cuh"

inline float gated(float x, float up, int activation) {
  if (activation == 0) return __fdividef(x, 1 + __expf(-x)) * up;
  if (activation == 1) return x / 2 * (1 + erff(x * 0.70710678f)) * up;
  // (1 + tanh(y)) / 2 is the sigmoid of 2y, which takes half the instructions.
  if (activation == 2) return __fdividef(x, 1 + __expf(-1.59576912f * (x + 0.044715f * x * x * x))) * up;
  if (activation == 4) return x < 0 ? 0 : x * x;
  x = x > 7 ? 7 : x, up = up > 7 ? 7 : up < -7 ? -7 : up;  // unlike fminf, these keep a NaN
  return __fdividef(x, 1 + __expf(-1.702f * x)) * (up + 1);
}

// It branches once, so that the eight values' arithmetic overlaps.
inline Octet gated(const Octet& x, const Octet& up, int activation) {
  Octet result = {};
#pragma unroll
  for (int known = 0; known < 5; known++)
    if (activation == known) result = Octet::of([&](int i) { return gated(x[i], up[i], known); });
  return result;
}
