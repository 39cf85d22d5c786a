// Decode attention on the 4-bit KV cache, up to the parts that merge.cu adds up.
//
// Grid: (KV heads * groups of QUERIES queries, workers). The requests' visible pages are laid end to end, and each
// worker takes an equal share, so the grid does not depend on the lengths. A block's warps take its pages in turn, and
// each copies its own into a ring in shared memory.
//
// Both kernels read the batch and the statistics before the previous kernel has ended. Those were complete when the
// step's first `write_tokens` let its successor start.
//
// Compile-time: the fields of `DecodeTile` in tiles.py, SHARED_BYTES, and what softmax.cuh needs.
#include "async.cuh"
#include "softmax.cuh"

constexpr int THREADS = 32 * WARPS;

struct Shared {
  union {
    Page ring[STAGES];
    Part parts[QUERIES];
  } of_warp[WARPS];
  Page first;
  RecentPage recent[RECENT_PAGES];
  Query queries[QUERIES];
};
static_assert(sizeof(Shared) == SHARED_BYTES);
static_assert(STAGES <= 32, "`PageCopier::prefetch` knows only the first 32 pages");

// A request's new tokens, and the pages that they see.
struct Request {
  int first_row, tokens, length;
  int first_page, end_page;

  Request(const Batch& batch, int window, int index)
      : first_row(batch.starts[index]),
        tokens(batch.starts[index + 1] - first_row),
        length(batch.lengths[index]),
        first_page(max(length - tokens - window + 1, 0) / PAGE_TOKENS),
        end_page(pages_of(length)) {}

  // Its place in the line of all work: REQUEST_COST idle units for starting and finishing, and then one a page.
  int cost() const { return tokens > 0 && length > 0 ? REQUEST_COST + end_page - first_page : 0; }
};

// A worker's share of that line. Each warp works it out for itself.
struct Share {
  int size, begin, end;
  int request = 0, request_begin = 0;  // the request in which the share begins, and where that begins

  Share(const Batch& batch, int window) {
    const int lane = threadIdx.x % 32;
    auto cost_of = [&](int index) {
      const int cost = Request(batch, window, min(index, batch.requests - 1)).cost();
      return index < batch.requests ? cost : 0;
    };
    int total = 0;
#pragma unroll 4
    for (int done = 0; done < batch.requests; done += 32) total += cost_of(done + lane);
    total = __reduce_add_sync(ALL_LANES, total);
    // Short shares go to one block of each multiprocessor, since further blocks would only add parts to merge.
    const int even_size = (total + gridDim.y - 1) / gridDim.y;
    size = max(max(even_size, min(even_size * BLOCKS, FULL_SHARE)), LEAST_SHARE);
    begin = blockIdx.y * size;
    end = min(begin + size, total);
    if (begin >= end) return;

    int cost;
    for (;; request += 32) {
      cost = cost_of(request + lane);
      const int sum = __reduce_add_sync(ALL_LANES, cost);
      if (request_begin + sum > begin) break;
      request_begin += sum;
    }
    int running_sum = cost;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, running_sum, step);
      if (lane >= step) running_sum += earlier;
    }
    const bool is_before = request_begin + running_sum <= begin;
    request += __reduce_add_sync(ALL_LANES, int(is_before));
    request_begin += __reduce_add_sync(ALL_LANES, is_before ? cost : 0);
  }
};

// A whole warp gives this hint. It is safe while an earlier kernel still writes there, and of use only then.
inline void prefetch_to_l2(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900 && PREFETCHES
  if (elect_one()) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Copies a warp's pages into shared memory, one after the other. It looks up 32 of them at a time.
class PageCopier {
  const int lane = threadIdx.x % 32;
  const u8* lanes_bytes;  // in block 0
  u32 block_stride;
  const int* blocks;
  int count, started = 0;
  u32 lanes_block;

  void look_up() { lanes_block = started + lane < count ? blocks[(started + lane) * WARPS] : 0; }

 public:
  // The pages are every WARPS-th, from `first` to before `end`.
  PageCopier(const Cache& cache, int head, const int* all_blocks, int first, int end)
      : lanes_bytes((const u8*)&cache.page(0, head) + 16 * lane),
        block_stride(cache.block_stride),
        blocks(all_blocks + first),
        count((end - first + WARPS - 1) / WARPS) {
    asm("" : "+l"(lanes_bytes));  // Or else the compiler works it out again for each page.
    look_up();
  }

  void prefetch(const Cache& cache, int head) const {
#pragma unroll 1
    for (int i = 0; i < min(count, STAGES); i++)
      prefetch_to_l2(&cache.page(__shfl_sync(ALL_LANES, lanes_block, i), head), sizeof(Page));
  }

  // Commits a group of copies, which is empty after the last page.
  void start_next(Page& to) {
    const u8* from = lanes_bytes + u64(__shfl_sync(ALL_LANES, lanes_block, started)) * block_stride;
    const bool has_page = started < count;
    if (++started % 32 == 0) look_up();
    if (has_page) {
      const u32 address = shared_address(&to) + 16 * lane;
      FOR_EACH(i, 2 * CHANNEL_TILES) copy_16(address + 512 * i, from + 512 * i);
      if (lane < 8) copy_16(address + sizeof to.codes, from + sizeof to.codes);
    }
    commit_copies();
  }
};

// A block's work on pages `begin` to `end - 1` of one request.
struct Segment {
  const Cache& cache;
  const Decode& decode;
  Shared& shared;
  const Request& request;
  const int* blocks;
  Owner owner;
  int head, first_query, begin, end, warp;

  int lane() const { return threadIdx.x % 32; }
  int query_count() const { return min(request.tokens * decode.group - first_query, QUERIES); }
  bool has_corrections(int page) const { return owner.row >= 0 && is_recent(page, request.length); }

  // Starts to fill the ring, and meanwhile puts the queries and the pages' other layers into shared memory.
  void start(bool is_first, PageCopier& copier) const {
    const QueryVector gains = QueryVector::load(cache.gains(head, KEY));
    if (is_first) copier.prefetch(cache, head);
    if (is_first && warp == 0) {
      if (begin == 0) prefetch_to_l2(cache.first + head, sizeof(Page));
      if (has_corrections(end - 1)) prefetch_to_l2(cache.recent_pages(owner.row, head), sizeof shared.recent);
    }
    wait_for_previous_kernel();

    // The queries are asked for first, or they would queue behind the pages.
    constexpr int AT_ONCE = THREADS / QueryVector::LANES, ROUNDS = (QUERIES + AT_ONCE - 1) / AT_ONCE;
    auto query_of = [](int round) { return int(round * AT_ONCE + threadIdx.x / QueryVector::LANES); };
    QueryVector::Activations raw[ROUNDS] = {};
    FOR_EACH(round, ROUNDS) {
      const int query = first_query + query_of(round);
      const int row = request.first_row + query / decode.group;
      if (query_of(round) < query_count())
        raw[round] = QueryVector::fetch(decode.queries.at(row, head * decode.group + query % decode.group));
    }
    if (begin == 0) copy_together<sizeof(Page), THREADS>(&shared.first, cache.first + head, threadIdx.x);
    if (has_corrections(end - 1))
      copy_together<sizeof shared.recent, THREADS>(shared.recent, cache.recent_pages(owner.row, head), threadIdx.x);
    commit_copies();
    FOR_EACH(stage, STAGES) copier.start_next(shared.of_warp[warp].ring[stage]);

    const float scale = SOFTCAP ? __fdividef(2 * LOG2_E * decode.scale, decode.softcap) : LOG2_E * decode.scale;
    FOR_EACH(round, ROUNDS) {
      if (round * AT_ONCE + warp * 32 / QueryVector::LANES >= QUERIES) break;
      const int position = request.length - request.tokens + (first_query + query_of(round)) / decode.group;
      const QueryVector query = QueryVector::widened(raw[round]);
      shared.queries[query_of(round)].fill(query, gains, cache.means(head, KEY), scale, position);
    }
    wait_for_commits<STAGES>();
    __syncthreads();
  }

  int position_of(int page, int half) const { return page * PAGE_TOKENS + 8 * half + lane() / 4; }

  // Calls `use(layer, its scales)` for each of the pages that add up to this one: the stored page, the usual first
  // token and the corrections. Tokens that do not count, whose bytes may be anything, get zeros for their scales.
  template <typename Use>
  void for_each_layer(const Page& held, int page, Use use) const {
    constexpr int STORED = 0, FIRST = 1, CORRECTIONS = 2;
    const RecentPage& recent = shared.recent[u32(page) % RECENT_PAGES];
#pragma unroll 1
    for (int i = STORED; i <= CORRECTIONS; i++) {
      if ((i == FIRST && page > 0) || (i == CORRECTIONS && !has_corrections(page))) continue;
      const Page& layer = i == STORED ? held : i == FIRST ? shared.first : recent.corrections;
      Scales scales = layer.scales[lane() / 4];
      FOR_EACH(half, 2) {
        const int position = position_of(page, half);
        if (position >= request.length || (i == CORRECTIONS && !recent.corrects(owner.ticket, position)))
          scales.words[half][KEY] = scales.words[half][VALUE] = 0;
      }
      use(layer, scales);
    }
  }

  void cap(Scores& scores) const {
    const float limit = decode.softcap * LOG2_E;
    FOR_EACH(half, 2) FOR_EACH(j, OWN_QUERIES) {
      const float x = scores[half][j] + shared.queries[own_query(j)].of_mean;
      scores[half][j] = limit - __fdividef(2 * limit, power_of_2(x) + 1);
    }
  }

  void mask(int page, Scores& scores) const {
    const float MINUS_INFINITY = __uint_as_float(0xff800000);
    FOR_EACH(half, 2) FOR_EACH(j, OWN_QUERIES) {
      const u32 age = shared.queries[own_query(j)].position - position_of(page, half);  // huge for a later token
      if (age >= u32(decode.window)) scores[half][j] = MINUS_INFINITY;
    }
  }

  void attend_plain(Softmax& softmax, const Page& held) const {
    const Scales scales = held.scales[lane() / 4];
    Scores scores;
    softmax.score</*ADDS=*/false>(held, scales, scores);
    if constexpr (SOFTCAP) cap(scores);
    softmax.weigh(scores, largest_value_scale(scales));
    softmax.add_values(held, scales, scores);
  }

  // For a page that may have hidden tokens or several layers.
  void attend_edge(Softmax& softmax, const Page& held, int page) const {
    Scores scores = {};
    float value_scale = 0;
    for_each_layer(held, page, [&](const Page& layer, const Scales& scales) {
      softmax.score</*ADDS=*/true>(layer, scales, scores);
      value_scale = fmaxf(value_scale, largest_value_scale(scales));
    });
    if constexpr (SOFTCAP) cap(scores);
    mask(page, scores);
    softmax.weigh(scores, value_scale);
    for_each_layer(held, page, [&](const Page& layer, const Scales& scales) {
      softmax.add_values(layer, scales, scores);
    });
  }

  // Writes one part for each query.
  void run(bool is_first, Part* parts) const {
    PageCopier copier(cache, head, blocks, begin + warp, end);
    start(is_first, copier);
    Softmax softmax(shared.queries);
    int page = begin + warp, stage = 0;
    auto take_page = [&](auto attend) {
      Page& held = shared.of_warp[warp].ring[stage];
      wait_for_commits<STAGES - 1>();
      __syncwarp();
      attend(held);
      __syncwarp();
      copier.start_next(held);
      page += WARPS;
      stage = stage == STAGES - 1 ? 0 : stage + 1;
    };
    // The windows of a request's new tokens begin in its first two pages, and those tokens lie in its last two.
    const int plain_begin = request.first_page + 2, plain_end = min(request.end_page - RECENT_PAGES, end);
    while (page < end) {
      if (page >= plain_begin)
        while (page < plain_end) take_page([&](const Page& held) { attend_plain(softmax, held); });
      if (page < end) take_page([&](const Page& held) { attend_edge(softmax, held, page); });
    }

    softmax.store(shared.of_warp[warp].parts, query_count());
    __syncthreads();
    for (int query = warp; query < query_count(); query += WARPS) {
      HeldPart all;
      all.add(WARPS, [&](int i) -> const Part& { return shared.of_warp[i].parts[query]; });
      all.store(parts[query]);
    }
    __syncthreads();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    attend_pages(const __grid_constant__ Cache cache, const __grid_constant__ Batch batch,
                 const __grid_constant__ Decode decode) {
  extern __shared__ __align__(128) Shared shared[];
  let_next_kernel_start();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // The shuffle tells the compiler that it is uniform.
  const int head = blockIdx.x % cache.heads, first_query = blockIdx.x / cache.heads * QUERIES;
  const Share share(batch, decode.window);

  bool is_first = true;
  int request_begin = share.request_begin;
  for (int index = share.request; share.begin < share.end && request_begin < share.end; index++) {
    const Request request(batch, decode.window, index);
    const int pages_begin = request_begin + REQUEST_COST;
    request_begin += request.cost();
    const int begin = request.first_page + max(share.begin - pages_begin, 0);
    const int end = request.first_page + min(share.end, request_begin) - pages_begin;
    if (begin >= end || first_query >= request.tokens * decode.group) continue;

    const int* blocks = batch.blocks(index);
    const Owner owner = batch.owners[index];
    const Segment segment = {cache, decode, *shared, request, blocks, owner, head, first_query, begin, end, warp};
    segment.run(is_first, &decode.part(blockIdx.y, index, cache.heads, head, first_query));
    is_first = false;
    if (begin == request.first_page && blockIdx.x == 0 && threadIdx.x == 0)
      decode.spans[index] = {int(blockIdx.y), (request_begin - 1) / share.size - int(blockIdx.y) + 1};
  }
  wait_for_previous_kernel();  // Even with no work, this kernel must not end before that one.
}
