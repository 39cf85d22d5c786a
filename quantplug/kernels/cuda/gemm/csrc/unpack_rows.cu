// Writes rows of a QuantWeight, in its own layout, as a dense matrix, rounded once. A thread does 8 columns.
// Compile-time: BITS, SCALE_TYPE, ZERO_TYPE, and SCALE_A_COLUMN if each column has its own scale, in whole vectors.
#include "numbers.cuh"

// unpacking.py mirrors this struct. Any of `zeros`, `row_group`, `column_group` and `ids` may be null.
struct Rows {
  const u8* codes;
  const SCALE_TYPE* scales;
  const ZERO_TYPE* zeros;
  const int* row_group;
  const int* column_group;
  const i64* ids;  // the rows to write; without them, those from `first_row` on
  Octet* out;      // rows are padded to whole vectors
  int first_row, rows, columns, group_size, groups;
};

template <typename T>
struct alignas(sizeof(T) > 1 ? 16 : 8) Eight {
  T values[8];
};

template <typename T>
inline Eight<T> of_columns(const T* table, const Rows& w, int first_column) {
#if SCALE_A_COLUMN
  return *(const Eight<T>*)(table + first_column);
#else
  Eight<T> eight;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int column = min(first_column + i, w.columns - 1);
    eight.values[i] = table[w.column_group ? w.column_group[column] : column / w.group_size];
  }
  return eight;
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) unpack_rows(const __grid_constant__ Rows w) {
  const int vector = blockIdx.y * THREADS + threadIdx.x, vectors = (w.columns + 7) / 8;
  const i64 row = w.ids ? w.ids[blockIdx.x] : w.first_row + blockIdx.x, row_bytes = (i64(w.columns) * BITS + 7) / 8;
  if (row < 0 || row >= w.rows) asm volatile("trap;");  // as torch's own lookup does
  if (vector >= vectors) return;

  u64 codes = 0;
#pragma unroll
  for (int i = 0; i < BITS; i++)
    if (vector * BITS + i < row_bytes) codes |= u64(w.codes[row * row_bytes + vector * BITS + i]) << 8 * i;
  const i64 table_row = (w.row_group ? w.row_group[row] : row) * w.groups;
  const Eight<SCALE_TYPE> scales = of_columns(w.scales + table_row, w, vector * 8);
  Eight<ZERO_TYPE> zeros;
  if (w.zeros) zeros = of_columns(w.zeros + table_row, w, vector * 8);

  auto weight = [&](int i) {
    const float zero = w.zeros ? to_float(zeros.values[i]) : 1 << (BITS - 1);
    return (to_float(u8(codes >> i * BITS & ((1 << BITS) - 1))) - zero) * to_float(scales.values[i]);
  };
  w.out[i64(blockIdx.x) * vectors + vector] = Octet::of(weight);
}
