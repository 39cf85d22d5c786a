// How a tile holds its codes and its scales. A part of layout.cuh.
#pragma once
#include "async.cuh"

#if FP8
// Where the copy engine's swizzle puts fragment f of the row at this address.
inline u32 swizzled(u32 row, int f) { return row + (f ^ row / STEP_COLUMNS % 8) * 16; }

// In shared memory, on 128 bytes.
struct alignas(16) CodeTile {
  uint4 fragments[TILE_ROWS][STEP_FRAGMENTS];

  // Words 4f to 4f + 3 of `of_lane`: as they are, the A operand of 32 columns.
  void load_four(u32* words, int lane, int f) const {
    load_matrices(words, swizzled(shared_address(fragments[lane % 16]), lane / 16) ^ f * 32);
  }

  // Word 2f holds the upper row's four codes of fragment f, and the next word the lower row's.
  LaneCodes of_lane(int lane) const {
    LaneCodes codes;
#pragma unroll
    for (int f = 0; f < 4; f++) load_four(&codes.words[4 * f], lane, f);
    return codes;
  }
};
#else
// 16 x 128 codes, interleaved by lane in the widest vector that divides a lane's share.
struct alignas(16) CodeTile {
  static constexpr int WIDTH = BITS % 2 ? 2 : 4, VECTORS = 2 * BITS / WIDTH;
  struct alignas(4 * WIDTH) Vector {
    u32 words[WIDTH];
  } vectors[VECTORS][32];

  LaneCodes of_lane(int lane) const {
    LaneCodes codes;
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
      const Vector vector = vectors[v][lane];
#pragma unroll
      for (int i = 0; i < WIDTH; i++) codes.words[v * WIDTH + i] = vector.words[i];
    }
    return codes;
  }
};
#endif

#if FP8_BY_ROW
struct GroupRecord {
  float scales[TILE_ROWS];

  LaneGroup of_lane(int lane) const { return {{{scales[lane / 4], scales[lane / 4 + 8]}}, {{0, 0}}}; }
};
#else
template <bool STORES_ZEROS>
struct Record {
  RowPair<SCALE_TYPE> scales[8];
  RowPair<ZERO_TYPE> zeros[8];

  LaneGroup of_lane(int lane) const { return {scales[lane / 4], zeros[lane / 4]}; }
};

template <>
struct Record<false> {
  RowPair<SCALE_TYPE> scales[8];

  LaneGroup of_lane(int lane) const { return {scales[lane / 4], {{SYMMETRIC_ZERO, SYMMETRIC_ZERO}}}; }
};

using GroupRecord = Record<ZERO_POINT != SYMMETRIC>;
#endif
