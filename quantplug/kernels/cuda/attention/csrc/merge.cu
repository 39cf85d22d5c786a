// Adds up the parts of each query's attention, and undoes the values' transform. `ways` warps take one query.
// Grid: (requests, groups of a request's queries). Compile-time: MOST_WAYS.
#include "async.cuh"
#include "parts.cuh"

using Sums = HeldPart::Sums;

extern "C" __global__ void __launch_bounds__(32 * MOST_WAYS)
    merge_parts(const __grid_constant__ Cache cache, const __grid_constant__ Batch batch,
                const __grid_constant__ Decode decode) {
  extern __shared__ __align__(16) Part of_warps[];
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, way = warp % decode.ways;
  const int query_heads = cache.heads * decode.group;
  const int index = (blockIdx.y * blockDim.x / 32 + warp) / decode.ways;
  const int request = blockIdx.x, token = index / query_heads, query_head = index % query_heads;
  const int head = query_head / decode.group;
  const int row = batch.starts[request] + token;
  const bool has_query = token < decode.max_queries && row < batch.starts[request + 1];
  const bool has_parts = has_query && batch.lengths[request] > 0;
  const Sums means = Sums::load(cache.means(head, VALUE)), gains = Sums::load(cache.gains(head, VALUE));
  wait_for_previous_kernel();

  HeldPart all;
  if (has_parts) {
    const Span span = decode.spans[request];
    const int query = token * decode.group + query_head % decode.group;
    const Part* first = &decode.part(span.first + way, request, cache.heads, head, query);
    const i64 stride = decode.ways * query_heads * decode.max_queries;
    const int count = (span.count - way + decode.ways - 1) / decode.ways;
    all.add(count, [&](int i) -> const Part& { return first[i * stride]; });
  }
  if (decode.ways > 1) {
    all.store(of_warps[warp]);
    __syncthreads();
    if (way == 0) all.add(decode.ways - 1, [&](int i) -> const Part& { return of_warps[warp + 1 + i]; });
  }
  if (way > 0 || !has_query) return;

  float total = all.weight;
  if (decode.sinks) {
    float sink = decode.sinks[query_head];
    if (decode.softcap == 0) {  // Such scores leave out the keys' mean.
      const Sums query = Sums::widened(Sums::fetch(decode.queries.at(row, query_head)));
      const Sums key_means = Sums::load(cache.means(head, KEY));
      sink -= decode.scale * Sums::sum([&](int i) { return query[i] * key_means[i]; });
    }
    total += power_of_2(sink * LOG2_E - all.top);
  }
  const float share = all.weight == 0 ? 0 : 1 / total;
  const Sums rotated = all.sums.rotated();
  const float mean_share = all.weight * share;  // A sink has no value, and so no mean.
  const Sums out = Sums::of([&](int i) { return __fdividef(rotated[i] * share, gains[i]) + means[i] * mean_share; });
  out.store(decode.out.at(row, query_head));
}
