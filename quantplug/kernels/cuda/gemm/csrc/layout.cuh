// The weight as layout.py packs it. Shared by every kernel.
// Compile-time: BITS; INTEGERS, FP8 or E2M1 for the code, or none of them for NF4; FP8_BY_ROW, GLOBAL_SCALES, FP8_X,
// INT8_X, SUBNORMAL_CODES, STACKED, STEP_GROUPS, GROUP_STARTS, ZERO_POINT, SCALE_TYPE, ZERO_TYPE.
#pragma once
#include "unpacked.cuh"

constexpr int TILE_ROWS = 16, STEP_COLUMNS = 128;
constexpr int STEP_FRAGMENTS = STEP_COLUMNS / 16;
constexpr int MIDDLE_CODE = 1 << (BITS - 1), LARGEST_CODE = (1 << BITS) - 1;
constexpr int SYMMETRIC_ZERO = INTEGERS ? MIDDLE_CODE : 0;
enum ZeroPoint { SYMMETRIC, INTEGER, FLOAT };

// A step's columns form STEP_GROUPS groups, and bit b of GROUP_STARTS is set if one starts at column 8b.
// `index` counts a lane's A registers, two to every 8 columns, and must be known at compile time.
inline int group_of(int index) { return __popc(GROUP_STARTS & ((2 << index / 2) - 1)) - 1; }
inline bool starts_group(int index) { return index % 2 == 0 && GROUP_STARTS >> index / 2 & 1; }
inline bool fragment_meets_group(int f, int group) { return group_of(f * 4) == group || group_of(f * 4 + 2) == group; }

// A lane's 64 codes of a tile.
struct LaneCodes {
  u32 words[2 * BITS];
};

// A lane works on two rows of a tile: lane / 4, and 8 rows below it.
template <typename T>
struct alignas(2 * sizeof(T)) RowPair {
  T row[2];
};

struct LaneGroup {
  RowPair<SCALE_TYPE> scales;
  RowPair<ZERO_TYPE> zeros;

  float scale(int row) const { return to_float(scales.row[row]); }
  float zero(int row) const { return to_float(zeros.row[row]); }
};

#include "tile.cuh"
#if INTEGERS
#include "integer_codes.cuh"
#else
#include "float_codes.cuh"
#endif

struct alignas(16) GroupTile {
  GroupRecord groups[STEP_GROUPS];
};

// A run of tokens that go to one expert of a stack.
struct alignas(16) TokenBlock {
  int expert, first_token, tokens;
  int blocks;  // in all; only the first entry has it
};

// y[tokens, rows] = x[tokens, columns] @ weight.T + bias. launcher.py mirrors this struct.
struct Problem {
  const CodeTile* codes;    // [steps, stored_tiles]
  const GroupTile* groups;  // [steps, group_stride]
  const Activation* x;      // rows start on 16 bytes
  const Activation* bias;   // may be null; a stack has a row for each expert
  Activation* y;
  const u16* sources;       // for a kernel that gathers x itself; see gather.cuh
  union {
    const TokenBlock* blocks;  // if STACKED; complete before the kernel starts
    const int* expert_ids;     // with BY_PAIR; see pairs.cuh
  };
  const float* row_scales;   // with FP8_BY_ROW or FP8_X; by stored row
  const float* token_scales;  // with FP8_X
  const float* global_scales;  // with GLOBAL_SCALES; by stored row
  i64 x_stride;
  int tokens, rows;
  int columns;  // a multiple of 8
  int steps, row_tiles;
  int stored_tiles;  // row_tiles, times the experts of a stack
  int group_stride;  // stored_tiles, or 0 when all steps share their scales
  int slots;         // with BY_PAIR: the pairs that share a row of x
  int activation;    // with BY_PAIR: what y passes through, as in activations.cuh, or -1

  // For FP8, the tile's first row; the others follow at `row_bytes()`.
  const CodeTile* tile_at(int step, int tile) const {
    if (FP8) return (const CodeTile*)((const u8*)codes + tile * TILE_ROWS * row_bytes() + step * STEP_COLUMNS);
    return codes + i64(step) * stored_tiles + tile;
  }
  // Past the L1, which may hold an earlier layer's blocks until this kernel has waited.
  TokenBlock block_at(int index) const {
    TokenBlock b;
    asm volatile("ld.global.cg.v4.s32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(b.expert), "=r"(b.first_token), "=r"(b.tokens), "=r"(b.blocks) : "l"(blocks + index));
    return b;
  }
  i64 row_bytes() const { return i64(steps) * STEP_COLUMNS; }
};
