// The 4-bit KV cache and a step's requests. kernels/attention/ specifies both, and layout.py there explains a page.
#pragma once
#include "vector.cuh"

constexpr int PAGE_TOKENS = 16, RECENT_PAGES = 2;
constexpr int CHANNEL_TILES = HEAD_SIZE / 64;
constexpr int KEY = 0, VALUE = 1;  // the two kinds of vector

// Of tokens g and g + 8. Each word has a scale in its low half, and an offset in its high half.
struct alignas(16) Scales {
  u32 words[2][2];  // [token / 8][kind]
};
struct Page {
  uint4 codes[2][CHANNEL_TILES][32];  // [kind][tile of 64 channels][lane]
  Scales scales[8];                   // [token % 8]
};
struct RecentPage {
  Page corrections;
  int2 tags[8][2];  // [token % 8][token / 8]: the ticket and the position

  bool corrects(int ticket, int position) const {
    const int2 tag = tags[u32(position) % 8][u32(position) / 8 % 2];
    return tag.x == ticket && tag.y == position;
  }
};

inline float scale_in(u32 word) { return Bfloat::half_of(word, false); }
inline float offset_in(u32 word) { return Bfloat::half_of(word, true); }

inline int pages_of(int length) { return u32(length + PAGE_TOKENS - 1) / PAGE_TOKENS; }
inline bool is_recent(int page, int length) { return page >= pages_of(length) - RECENT_PAGES; }

// arguments.py mirrors these two structs.
struct Cache {
  u8* pages;
  u8* recent;
  const float* all_means;
  const float* all_gains;
  const Page* first;
  i64 head_stride, recent_stride;
  int block_stride, heads;

  Page& page(int block, int head) const { return *(Page*)(pages + head * head_stride + i64(block) * block_stride); }
  RecentPage* recent_pages(int row, int head) const {
    return (RecentPage*)(recent + row * recent_stride) + head * RECENT_PAGES;
  }
  const float* means(int head, int kind) const { return all_means + (2 * head + kind) * HEAD_SIZE; }
  const float* gains(int head, int kind) const { return all_gains + (2 * head + kind) * HEAD_SIZE; }
};

struct Owner {
  int row, ticket;
};
struct Batch {
  const int* starts;
  const int* lengths;
  const int* table;
  const Owner* owners;
  i64 table_stride;
  int requests;

  const int* blocks(int request) const { return table + request * table_stride; }
};
