// The activations of a gated MLP, in the order of ACTIVATIONS in kernels/base.py.
#pragma once

inline float activated(float x, int activation) {
  if (activation == 0) return __fdividef(x, 1 + __expf(-x));
  if (activation == 1) return x / 2 * (1 + erff(x * 0.70710678f));
  return x / 2 * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
}
