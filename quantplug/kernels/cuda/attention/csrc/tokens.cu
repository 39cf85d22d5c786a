// Writes tokens to the cache, and unpacks them. A few lanes take one key or value.
// Grid: (rows, 2 * KV heads). Compile-time: THREADS, LANE_CHANNELS, and the constants of kernels/attention/.
#include "async.cuh"
#include "cache.cuh"

using Token = Vector<LANE_CHANNELS>;
constexpr int QUADS = LANE_CHANNELS / 4;  // A quad is the 16 bits that hold four adjacent channels' codes.

// A lane's channels of a rounded vector.
struct Coded {
  u32 quads[QUADS];
  u32 scale_and_offset;

  Token decoded() const {
    const float scale = scale_in(scale_and_offset), offset = offset_in(scale_and_offset);
    return Token::of([&](int i) { return fmaf(to_float(u8(quads[i / 4] >> i % 4 * 4 & 15)), scale, offset); });
  }
};

// It follows `encode` in rounding.py.
inline Coded encode(const Token& x) {
  const float high = Token::largest([&](int i) { return x[i]; });
  const float low = -Token::largest([&](int i) { return -x[i]; });
  const float step = (high - low) * float(CLIP / LARGEST_CODE);
  const float per_step = step > 0x1p-120f ? 1 / step : 0;
  const Token codes = Token::of([&](int i) {
    return fminf(fmaxf(rintf((x[i] - (low + high) / 2) * per_step + LARGEST_CODE / 2.f), 0), LARGEST_CODE);
  });

  const float mean = Token::sum([&](int i) { return x[i]; }) / HEAD_SIZE;
  const float mean_code = Token::sum([&](int i) { return codes[i]; }) / HEAD_SIZE;
  const float variance = Token::sum([&](int i) { return (x[i] - mean) * (x[i] - mean); });
  const float covariance = Token::sum([&](int i) { return (x[i] - mean) * (codes[i] - mean_code); });
  const float scale = scale_in(Bfloat::x2(covariance > 0 ? variance / covariance : 0, 0));
  Coded coded = {{}, Bfloat::x2(scale, mean - scale * mean_code)};
#pragma unroll
  for (int i = 0; i < LANE_CHANNELS; i++) coded.quads[i / 4] |= u32(codes[i]) << i % 4 * 4;
  return coded;
}

// Where a lane's channels of one key or value lie in a page.
struct Place {
  int kind, token;

  // The index of one of the lane's quads, among the half words of the page's keys or values.
  int index_of(int own_quad) const {
    const int quad = Token::lane() * QUADS + own_quad;
    const int tile = quad / 16, in_tile = quad % 16;
    const int reader = kind == KEY ? token % 8 * 4 + in_tile / 4 : in_tile / 2 * 4 + token % 8 / 2;
    const int in_pair_of_words = kind == KEY ? quad % 4 : quad % 2 * 2 + token % 2;
    return (tile * 32 + reader) * 8 + token / 8 * 4 + in_pair_of_words;
  }

  Coded load(const Page& page) const {
    Coded coded = {{}, page.scales[token % 8].words[token / 8][kind]};
#pragma unroll
    for (int i = 0; i < QUADS; i++) coded.quads[i] = ((const u16*)page.codes[kind])[index_of(i)];
    return coded;
  }

  void store(Page& page, const Coded& coded) const {
    if (Token::lane() == 0) page.scales[token % 8].words[token / 8][kind] = coded.scale_and_offset;
#pragma unroll
    for (int i = 0; i < QUADS; i++) ((u16*)page.codes[kind])[index_of(i)] = coded.quads[i];
  }
};

// arguments.py mirrors this struct.
struct Tokens {
  Rows keys, values;
  const i64* slots;  // only for `write_tokens`
  int rows;
};

// The vector that a lane works on. Lanes that have none go through the same steps, for the sake of the shuffles.
struct Task {
  int row, head, kind;
  int request = -1;  // of a row that has none
  int length = 0, position = -1;
  Owner owner = {-1, 0};

  Task(const Batch& batch, int rows)
      : row(blockIdx.x * (THREADS / Token::LANES) + threadIdx.x / Token::LANES),
        head(blockIdx.y / 2),
        kind(blockIdx.y % 2) {
    // A binary search, whose first guess is right if all requests have equally many rows.
    int low = 0, high = row < rows ? batch.requests : 0;
    int guess = min(int((row + 0.5f) / rows * batch.requests), high - 1);
    for (; low < high; guess = (low + high) / 2) {
      const int start = batch.starts[guess], end = batch.starts[guess + 1];
      if (row < start) high = guess;
      else if (row >= end) low = guess + 1;
      else {
        request = guess;
        length = batch.lengths[guess];
        position = length - (end - row);
        owner = batch.owners[guess];
        break;
      }
    }
  }

  Activation* vector(const Tokens& tokens) const { return (kind == KEY ? tokens.keys : tokens.values).at(row, head); }

  // Null if the token cannot have a correction.
  RecentPage* recent_page(const Cache& cache) const {
    const int page = position / PAGE_TOKENS;
    if (owner.row < 0 || position < 0 || !is_recent(page, length)) return nullptr;
    return cache.recent_pages(owner.row, head) + page % RECENT_PAGES;
  }

  Token usual_first_token(const Cache& cache) const { return Place{kind, 0}.load(cache.first[head]).decoded(); }
};

inline Token add(const Token& x, float sign, const Token& y) {
  return Token::of([&](int i) { return fmaf(sign, y[i], x[i]); });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    write_tokens(const __grid_constant__ Cache cache, const __grid_constant__ Batch batch,
                 const __grid_constant__ Tokens tokens) {
  // In this order, no later kernel starts before the batch is complete. decode.cu relies on that.
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Task task(batch, tokens.rows);
  const bool has_row = task.row < tokens.rows;
  const i64 slot = has_row ? tokens.slots[task.row] : -1;
  const Token x = Token::widened(has_row ? Token::fetch(task.vector(tokens)) : Token::Activations{});
  const Token means = Token::load(cache.means(task.head, task.kind));
  const Token gains = Token::load(cache.gains(task.head, task.kind));

  const float limit = task.kind == KEY ? KEY_LIMIT : VALUE_LIMIT;
  const Token rotated = Token::of([&](int i) { return saturated((x[i] - means[i]) * gains[i], limit); }).rotated();
  Token y = Token::of([&](int i) { return saturated(rotated[i], limit); });
  if (task.position == 0) y = add(y, -1, task.usual_first_token(cache));

  const bool is_kept = slot >= 0 && task.request >= 0;
  const Coded coded = encode(y);
  if (is_kept) Place{task.kind, int(slot % PAGE_TOKENS)}.store(cache.page(slot / PAGE_TOKENS, task.head), coded);

  RecentPage* recent = is_kept ? task.recent_page(cache) : nullptr;
  if (!__any_sync(ALL_LANES, recent != nullptr)) return;
  const Coded correction = encode(add(y, -1, coded.decoded()));
  if (!recent) return;
  const int token = task.position % PAGE_TOKENS;
  Place{task.kind, token}.store(recent->corrections, correction);
  if (task.kind == KEY && Token::lane() == 0) recent->tags[token % 8][token / 8] = {task.owner.ticket, task.position};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    unpack_tokens(const __grid_constant__ Cache cache, const __grid_constant__ Batch batch,
                  const __grid_constant__ Tokens tokens) {
  wait_for_previous_kernel();
  const Task task(batch, tokens.rows);
  Token y = {};
  if (task.position >= 0) {
    const Place place = {task.kind, task.position % PAGE_TOKENS};
    y = place.load(cache.page(batch.blocks(task.request)[task.position / PAGE_TOKENS], task.head)).decoded();
    const RecentPage* recent = task.recent_page(cache);
    if (recent && recent->corrects(task.owner.ticket, task.position))
      y = add(y, 1, place.load(recent->corrections).decoded());
    if (task.position == 0) y = add(y, 1, task.usual_first_token(cache));
  }
  const Token means = Token::load(cache.means(task.head, task.kind));
  const Token gains = Token::load(cache.gains(task.head, task.kind));
  const Token rotated = y.rotated();
  const Token x = Token::of([&](int i) { return __fdividef(rotated[i], gains[i]) + means[i]; });
  if (task.position >= 0) x.store(task.vector(tokens));
}
