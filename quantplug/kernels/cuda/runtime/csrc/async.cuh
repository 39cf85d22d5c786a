// Asynchronous copies, barriers, and overlap between launches.
#pragma once
#include "numbers.cuh"

inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Programmatic dependent launch: a kernel may start, and fetch weights, while the one before it still runs.
inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// Must come before any access to memory that is not a weight.
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For what an earlier kernel has finished writing, before this one has waited. The L1 may still hold older bytes.
inline int load_past_l1(const int* from) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

// Weights that are read once should not push the activations out of the L2.
inline u64 cache_policy(bool read_once) {
  u64 policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Takes no cache policy: given one, CUDA 13.0's assembler can emit a copy that reads registers it never set.
inline void copy_16(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
inline void copy_16_or_zeros(u32 to, const void* from, bool in_bounds) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(in_bounds ? 16 : 0)
               : "memory");
}
inline void copy_4(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
template <int BYTES, int THREAD_COUNT, typename Index>
inline void copy_together(void* to, const void* from, Index thread) {
#pragma unroll
  for (int done = 0; done < BYTES; done += 16 * THREAD_COUNT)
    if (done + 16 * THREAD_COUNT <= BYTES || done + thread * 16 < BYTES)
      copy_16(shared_address(to) + thread * 16 + done, (const char*)from + thread * 16 + done);
}
inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Copies can also be waited for in groups: for all but the last PENDING that were committed.
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
inline void wait_for_commits() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Barrier 0 is that of `__syncthreads`.
inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

inline void load_matrices(u32* four, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(row) : "memory");
}

// The rest needs SM90, where it is used.
struct Barrier {
  u64 state;

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  void wait(u32 parity) {
    asm volatile("{ .reg .pred done; retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra retry; }"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

// True in one lane. Unlike a test of the lane's number, it lets the compiler keep operands in uniform registers.
inline bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Orders this thread's use of shared memory, barriers included, before the copy engine's.
inline void fence_for_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline void copy_bulk(void* to, const void* from, u32 bytes, Barrier& done, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy) : "memory");
}

struct alignas(64) TensorMap {
  u64 opaque[16];

  void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
  // Copies one box. What lies outside the tensor arrives as zeros.
  void copy(void* to, int column, int row, Barrier& done) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(to)), "l"(this), "r"(column), "r"(row), "r"(shared_address(&done)) : "memory");
  }
  void copy(void* to, int column, int row, Barrier& done, u64 policy) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(this), "r"(column), "r"(row), "r"(shared_address(&done)), "l"(policy)
                 : "memory");
  }
};
