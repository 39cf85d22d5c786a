// The SM90 instructions that only the wgmma kernel needs.
#pragma once
#include "async.cuh"

// In units of 16 bytes, cut to the 14 bits that a descriptor has for it.
inline u32 operand_address(const void* pointer) { return shared_address(pointer) % (1 << 18) / 16; }
// An operand with rows of 128 bytes, swizzled in blocks of 8 rows.
inline u64 operand_descriptor(u32 address) { return 1ull << 62 | u64(1024 / 16) << 32 | address; }

inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a register's reads or writes across the asynchronous instructions.
inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
inline void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#if INT8_X
using Sum = u32;
#else
using Sum = float;
#endif

// d += a @ b. The operand lists grow with TOKENS, so tiles.py spells them out.
#define WGMMA "wgmma.mma_async.sync.aligned." WGMMA_SHAPE " " WGMMA_OPERANDS ";"
#if A_IN_SHARED
inline void wgmma(Sum (&d)[TOKENS / 2], u64 a, u64 b) { asm volatile(WGMMA : WGMMA_ACCUMULATORS : "l"(b), "l"(a)); }
#else
inline void wgmma(Sum (&d)[TOKENS / 2], const u32 (&a)[4], u64 b) {
  asm volatile(WGMMA : WGMMA_ACCUMULATORS : "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}
#endif

template <int REGISTERS>
inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Orders no memory, which would cost a fence across the whole GPU. Threads that have exited count as arrived.
inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
inline void fence_barriers_for_cluster() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// `to` and `done` name places in the shared memory of block `rank` of the cluster, by their twins in this block.
inline void send_to_rank(int rank, float4* to, float4 values, Barrier& done) {
  asm volatile("{ .reg .u32 to, done; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 done, %2, %0;"
               "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, [done]; }"
               ::"r"(rank), "r"(shared_address(to)), "r"(shared_address(&done)),
               "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w) : "memory");
}

inline void store_transposed(void* row, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(shared_address(row)), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}
