// E4M3 codes and their scales: how a tile holds them, and how they are unpacked. A part of layout.cuh.
#pragma once
#include "async.cuh"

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

struct GroupRecord {
  float scales[TILE_ROWS];

  LaneGroup of_lane(int lane) const { return {{{scales[lane / 4], scales[lane / 4 + 8]}}, {{0, 0}}}; }
};

// Exact. The bits move into a 16-bit float's fields, and a multiplication makes up for its larger exponent bias.
inline u32 codes_x2(const LaneCodes& codes, int index) {
  constexpr int SHIFT = Unpacked::MANTISSA - 3;
  u32 sign_extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended)
      : "r"(codes.words[index / 4 * 2 + index % 2]), "r"(index / 2 % 2 ? 0xb3a2 : 0x9180));
  const u32 pair = sign_extended << SHIFT & (SIGN_X2 | (0x7f << SHIFT) * BOTH_HALVES);
  return Unpacked::fma_x2(pair, power_of_two_x2(Unpacked::EXPONENT_BIAS - 7), SIGN_X2);
}
