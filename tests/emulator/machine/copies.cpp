// TMA and cp.async. A copy is checked when it is issued, and lands later. A load poisons its destination at once, so
// both reading it too early and loading over data that is still needed give NaN.
#include "machine.h"

namespace emulator {
namespace {

// Sixteen bytes of a box. The first `bytes` of them are inside the map's extents.
struct Piece {
  unsigned offset, bytes;
  char* global;
  unsigned size = 16;  // a cp.async may move less
};

const TensorMap& checked_map(const void* address, Corner corner) {
  if (uintptr_t(address) - uintptr_t(launch.parameters) >= launch.parameter_bytes || uintptr_t(address) % 64) {
    fail("a tensor map must be a kernel parameter, aligned to 64 bytes");
  }
  const auto& map = *static_cast<const TensorMap*>(address);
  if (map.tag != TensorMap::kTag) fail("TMA is given a slot that holds no tensor map");
  if (corner.x * map.element_bytes % 16) fail("a TMA box starts at element %d, not a multiple of 16 bytes", corner.x);
  return map;
}

std::vector<Piece> pieces_of(const TensorMap& map, const void* shared, Corner corner, bool stores) {
  const char* what = stores ? "a TMA store" : "a TMA load";
  const long line = map.box[0] * map.element_bytes, start = long(corner.x) * map.element_bytes;
  const long line_end = map.extents[0] * map.element_bytes;
  unsigned offset = shared_offset(what, shared, line * map.box[1] * map.box[2], 128);
  std::vector<Piece> pieces;
  for (long z = corner.z; z < long(corner.z) + map.box[2]; ++z) {
    for (long y = corner.y; y < long(corner.y) + map.box[1]; ++y) {
      for (long x = start; x < start + line; x += 16, offset += 16) {
        const bool inside = uint64_t(z) < map.extents[2] && uint64_t(y) < map.extents[1] && x >= 0 && x < line_end;
        const unsigned bytes = inside ? std::min(16l, line_end - x) : 0;
        char* global = reinterpret_cast<char*>(map.base + z * map.pitches[1] + y * map.pitches[0] + x);
        if (inside) check_global(what, global, bytes, stores, 16);
        pieces.push_back({swizzled(offset, map.swizzle_bytes), bytes, global});
      }
    }
  }
  return pieces;
}

void land(Block& block, const Piece& piece, bool rounds_to_tf32) {
  uint32_t words[4] = {};
  if (piece.bytes) memcpy(words, piece.global, piece.bytes);
  for (uint32_t& word : words) {
    const bool is_finite = ~word & 0x7f800000;
    if (rounds_to_tf32 && is_finite) word = (word + 0xfff + (word >> 13 & 1)) & ~0x1fff;
  }
  memcpy(shared_at(block, piece.offset, piece.size), words, piece.size);
}

bool have_landed(const Copies& copies, unsigned end) {
  return copies.in_flight.empty() || *copies.in_flight.begin() >= end;
}

void make_due_arrivals(Block& block, Copies& copies) {
  for (auto& due = copies.arrivals; !due.empty() && have_landed(copies, due.front().first); due.pop_front()) {
    mbarrier_update(block, due.front().second, 1, 0);
  }
}

void start_copy(Copy kind, std::function<void(Block&)> move) {
  Copies& copies = self->copies[int(kind)];
  copies.in_flight.insert(copies.issued);
  later([&copies, &block = *self->block, number = copies.issued++, move = std::move(move)] {
    move(block);
    copies.in_flight.erase(number);
    make_due_arrivals(block, copies);
    wake_all(&copies);
  });
}

}  // namespace

void tma_prefetch(const void* map, Corner corner) { checked_map(map, corner); }

// Each block that the mask names gets the box, and has its own barrier count the bytes, the zeros included.
void tma_load(const void* address, const void* barrier, unsigned ranks, void* to, Corner corner) {
  const TensorMap& map = checked_map(address, corner);
  const std::vector<Piece> pieces = pieces_of(map, to, corner, false);
  const unsigned barrier_offset = shared_offset("an mbarrier", barrier, 8, 8);
  std::vector<Block>& blocks = self->block->cluster->blocks;
  if (!ranks || ranks >> blocks.size()) fail("the multicast mask %#x does not fit the cluster", ranks);
  for (Block& block : blocks) {
    if (!(ranks >> block.rank & 1)) continue;
    for (const Piece& piece : pieces) memset(shared_at(block, piece.offset, 16), kPoison, 16);
    later([&block, &map, pieces, barrier_offset] {
      for (const Piece& piece : pieces) land(block, piece, map.rounds_to_tf32);
      mbarrier_update(block, barrier_offset, 0, -16 * int(pieces.size()));
    });
  }
}

// As on the hardware, a line's last piece is stored whole. Only at the very end of a tensor is it cut short.
void tma_store(const void* map, const void* from, Corner corner) {
  if (corner.x < 0 || corner.y < 0 || corner.z < 0) fail("a TMA store starts at a negative coordinate");
  start_copy(Copy::kTmaStore, [pieces = pieces_of(checked_map(map, corner), from, corner, true)](Block& block) {
    for (const Piece& piece : pieces) {
      const char* source = shared_at(block, piece.offset, 16);
      if (piece.bytes) memcpy(piece.global, source, is_global(piece.global, 16, true) ? 16 : piece.bytes);
    }
  });
}

void mbarrier_expect(const void* barrier, int bytes) {
  mbarrier_update(*self->block, shared_offset("an mbarrier", barrier, 8, 8), 0, bytes);
}

void bulk_load(const void* from, const void* barrier, void* to, unsigned bytes) {
  if (!bytes || bytes % 16) fail("a bulk copy moves %u bytes, not a multiple of 16", bytes);
  check_global("a bulk copy", from, bytes, false, 16);
  const unsigned offset = shared_offset("a bulk copy", to, bytes, 16),
                 counter = shared_offset("an mbarrier", barrier, 8, 8);
  memset(to, kPoison, bytes);
  later([&block = *self->block, from, offset, bytes, counter] {
    memcpy(shared_at(block, offset, bytes), from, bytes);
    mbarrier_update(block, counter, 0, -int(bytes));
  });
}

void cp_async(const void* from, void* to, unsigned bytes, bool reads) {
  const Piece piece{shared_offset("a cp.async", to, bytes, bytes), reads ? bytes : 0u, (char*)from, bytes};
  if (reads) check_global("a cp.async", from, bytes, false, bytes);
  memset(to, kPoison, bytes);
  start_copy(Copy::kCpAsync, [piece](Block& block) { land(block, piece, false); });
}

void arrive_after_cp_async(const void* barrier) {
  Copies& copies = self->copies[int(Copy::kCpAsync)];
  copies.arrivals.push_back({copies.issued, shared_offset("an mbarrier", barrier, 8, 8)});
  make_due_arrivals(*self->block, copies);
}

void commit_copies(Copy kind) { self->copies[int(kind)].group_ends.push_back(self->copies[int(kind)].issued); }

void wait_for_copies(Copy kind, unsigned newest) {
  Copies& copies = self->copies[int(kind)];
  if (copies.group_ends.size() <= newest) return;
  while (!have_landed(copies, copies.group_ends.rbegin()[newest])) sleep_on(&copies, "its copies");
}

}  // namespace emulator
