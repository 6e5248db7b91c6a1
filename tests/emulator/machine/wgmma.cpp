// WGMMA. Each warp computes its own 16 rows, either when it commits them or as late as its wait allows.
#include "machine.h"

namespace emulator {
namespace {

constexpr int kMostN = 256, kMostK = 32;

int bytes_of(Type type) { return type == Type::TF32 ? 4 : type == Type::BF16 || type == Type::F16 ? 2 : 1; }

// Reads `rows` rows, from `first` on, of the matrix that a descriptor gives. Its fields count 16-byte units.
void read_matrix(uint64_t descriptor, Type type, bool k_major, int first, int rows, float (&to)[kMostK][kMostN]) {
  const auto field = [&](int bit) { return unsigned(descriptor >> bit & 0x3fff) * 16; };
  const unsigned start = field(0), next_panel = field(16), next_eight_lines = field(32), swizzle = descriptor >> 62;
  if (!swizzle || descriptor >> 49 & 7) fail("a WGMMA descriptor with no swizzle, or a base offset, is not modelled");
  const int width = 256 >> swizzle, bytes = bytes_of(type), run = 16 / bytes, panel_rows = width / bytes;
  for (int row = 0; row < rows; row += k_major ? 1 : run) {
    for (int k = 0; k < 2 * run; k += k_major ? run : 1) {
      const int at = first + row, line = k_major ? at : k;
      const unsigned along = k_major ? k * bytes : at / panel_rows * next_panel + at % panel_rows * bytes;
      const unsigned offset = start + line / 8 * next_eight_lines + line % 8 * width + along;
      char piece[20] = {};
      memcpy(piece, shared_at(*self->block, swizzled(offset, width), 16), 16);
      for (int i = 0; i < run; ++i) {
        unsigned bits;
        memcpy(&bits, piece + i * bytes, 4);
        (k_major ? to[k + i][row] : to[k][row + i]) = decode(type, bits);
      }
    }
  }
}

// A lane's four words are of two rows eight apart, in the first half of K and then in the second.
void read_registers(const Wgmma& wgmma, int lane, float (&to)[kMostK][kMostN]) {
  const int count = 4 / bytes_of(wgmma.a_type);
  for (int word = 0; word < 4; ++word) {
    for (int i = 0; i < count; ++i) {
      to[(word / 2 * 4 + lane % 4) * count + i][lane / 4 + word % 2 * 8] =
          decode(wgmma.a_type, wgmma.a_words[word] >> 32 / count * i);
    }
  }
}

template <class T>
void accumulate(const Wgmma& wgmma, int lane, const float (&product)[16][kMostN]) {
  T* values = static_cast<T*>(wgmma.accumulators);
  for (int i = 0; i < wgmma.n / 2; ++i) {
    const T term = product[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
    values[i] = (wgmma.accumulates ? values[i] : 0) + term;
  }
}

// One WGMMA's sums of int8 products are small enough to be exact in fp32.
void execute_oldest(Warp& warp) {
  static float a[kMostK][kMostN], b[kMostK][kMostN], product[16][kMostN];
  const Wgmma op = self->wgmmas.front();
  for (int lane = 0; lane < 32; ++lane) {
    const auto& own = warp.lanes[lane].wgmmas;
    if (own.empty() || own.front().a != op.a || own.front().b != op.b) fail("a warp's lanes issue different WGMMAs");
    if (op.a_in_registers) read_registers(own.front(), lane, a);
  }
  if (!op.a_in_registers) read_matrix(op.a, op.a_type, op.a_k_major, self->index / 32 % 4 * 16, 16, a);
  read_matrix(op.b, op.b_type, op.b_k_major, 0, op.n, b);
  for (int row = 0; row < 16; ++row) {
    memset(product[row], 0, op.n * sizeof(float));
    for (int k = 0; k < 32 / bytes_of(op.b_type); ++k) {
      for (int column = 0; column < (op.n & -8); ++column) product[row][column] += a[k][row] * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    auto& own = warp.lanes[lane].wgmmas;
    (op.b_type == Type::S8 ? accumulate<int> : accumulate<float>)(own.front(), lane, product);
    own.pop_front();
  }
}

void execute_all_but(Warp& warp, unsigned newest) {
  for (auto& ends = warp.wgmma_group_ends; ends.size() > newest; ends.pop_front()) {
    for (; warp.wgmmas_done < ends.front(); ++warp.wgmmas_done) execute_oldest(warp);
  }
}

// The lane that reaches the instruction last acts for the warp, before any other goes on.
bool is_last(const Warp& warp) { return warp.meeting.arrived + 1 == warp.meeting.size; }

}  // namespace

void wgmma_issue(const Wgmma& wgmma) { self->wgmmas.push_back(wgmma); }

void wgmma_commit() {
  Warp& warp = *self->warp;
  if (is_last(warp)) {
    warp.wgmma_group_ends.push_back(warp.wgmmas_done + self->wgmmas.size());
    if (!random_below(4)) execute_all_but(warp, 0);
  }
  sync_warp("warpgroup_commit_batch");
}

void wgmma_wait(unsigned newest) {
  if (is_last(*self->warp)) execute_all_but(*self->warp, newest);
  sync_warp("warpgroup_wait");
}

}  // namespace emulator
