// A query, key or value in float32, spread over adjacent lanes of a warp. Every lane must take part in each call.
// Compile-time: HEAD_SIZE.
#pragma once
#include "numbers.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

// A tensor of the shape [rows, heads, HEAD_SIZE]. arguments.py mirrors this struct.
struct Rows {
  Activation* data;
  i64 row_stride, head_stride;

  Activation* at(int row, int head) const { return data + row * row_stride + head * head_stride; }
};

// Adjacent numbers, aligned so that they move in the widest loads and stores.
template <typename Number, int COUNT>
struct alignas(COUNT * sizeof(Number) < 16 ? COUNT * sizeof(Number) : 16) Run {
  Number numbers[COUNT];
};

// Keeps a NaN, which `fminf` and `fmaxf` would hide.
inline float saturated(float x, float limit) { return fabsf(x) > limit ? copysignf(limit, x) : x; }

// Each of LANES lanes holds CHANNELS adjacent channels.
template <int CHANNELS>
struct Vector {
  static constexpr int LANES = HEAD_SIZE / CHANNELS;
  using Floats = Run<float, CHANNELS>;
  using Activations = Run<u32, CHANNELS / 2>;

  Floats held;

  float operator[](int i) const { return held.numbers[i]; }
  static int lane() { return threadIdx.x % LANES; }

  template <typename Value>
  static Vector of(Value value) {
    Vector result;
#pragma unroll
    for (int i = 0; i < CHANNELS; i++) result.held.numbers[i] = value(i);
    return result;
  }

  static Vector load(const float* from) { return {((const Floats*)from)[lane()]}; }
  void store(float* to) const { ((Floats*)to)[lane()] = held; }

  static Activations fetch(const Activation* from) { return ((const Activations*)from)[lane()]; }
  static Vector widened(const Activations& pairs) {
    return of([&](int i) { return Activation::half_of(pairs.numbers[i / 2], i % 2); });
  }
  // Saturates at the largest finite number.
  void store(Activation* to) const {
    constexpr float LARGEST = Activation::MANTISSA == Half::MANTISSA ? 0x1.ffcp15f : 0x1.fep127f;
    Activations pairs;
#pragma unroll
    for (int i = 0; i < CHANNELS; i += 2)
      pairs.numbers[i / 2] = Activation::x2(saturated((*this)[i], LARGEST), saturated((*this)[i + 1], LARGEST));
    ((Activations*)to)[lane()] = pairs;
  }

  // These combine `value(i)` over all channels, and give each lane the same result.
  template <typename Value, typename Combine>
  static float reduce(Value value, Combine combine) {
    float result = value(0);
#pragma unroll
    for (int i = 1; i < CHANNELS; i++) result = combine(result, value(i));
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) result = combine(result, __shfl_xor_sync(ALL_LANES, result, step));
    return result;
  }
  template <typename Value>
  static float sum(Value value) {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  template <typename Value>
  static float largest(Value value) {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }

  // The product with Sylvester's orthonormal Hadamard matrix, which is its own inverse.
  Vector rotated() const {
    Vector x = of([&](int i) { return (*this)[i] * (1 / sqrtf(HEAD_SIZE)); });
#pragma unroll
    for (int step = 1; step < CHANNELS; step *= 2)
      x = of([&](int i) { return i & step ? x[i ^ step] - x[i] : x[i ^ step] + x[i]; });
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) {
      const float sign = lane() & step ? -1 : 1;
      x = of([&](int i) { return fmaf(sign, x[i], __shfl_xor_sync(ALL_LANES, x[i], step)); });
    }
    return x;
  }
};
