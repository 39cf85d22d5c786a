// The tensor-core instruction of SM80 and up: d[16, 8] += a[16, 16] @ b[16, 8].
// Compile-time: MMA_TYPE, the type of a and b in PTX.
#pragma once
#include "numbers.cuh"

inline void mma(float (&d)[4], const u32 (&a)[4], const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." MMA_TYPE "." MMA_TYPE ".f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
