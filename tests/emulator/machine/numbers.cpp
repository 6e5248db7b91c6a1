// Conversions between fp32 and the narrower types.
#include <math.h>

#include "machine.h"

namespace emulator {
namespace {

struct Format {
  int exponent_bits, mantissa_bits;
  unsigned largest;  // the bits of the largest finite value

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  unsigned sign() const { return 1u << (exponent_bits + mantissa_bits); }
};

constexpr Format kFormats[] = {{8, 7, 0x7f7f}, {5, 10, 0x7bff}, {4, 3, 0x7e}, {5, 2, 0x7b}};  // in the order of Type

float value_of(Type type, unsigned bits) {
  const Format format = kFormats[int(type)];
  const unsigned magnitude = bits & (format.sign() - 1), one = 1 << format.mantissa_bits;
  const int exponent = std::max(magnitude / one, 1u);
  float value = ldexpf(magnitude - (exponent - 1) * one, exponent - format.bias() - format.mantissa_bits);
  if (magnitude > format.largest) value = type != Type::E4M3 && magnitude == format.largest + 1 ? INFINITY : NAN;
  return bits & format.sign() ? -value : value;
}

struct Table {
  float values[4][1 << 16];
  Table() {
    for (int i = 0; i < 4 << 16; ++i) values[i >> 16][i & 0xffff] = value_of(Type(i >> 16), i & 0xffff);
  }
} const table;

}  // namespace

// Reads the low bits of a word. Tensor cores ignore the last 13 bits of a TF32.
float decode(Type type, unsigned bits) {
  if (type == Type::TF32) return __builtin_bit_cast(float, bits & ~0x1fff);
  return type == Type::S8 ? int8_t(bits) : table.values[int(type)][bits & 0xffff];
}

// Rounds to the nearest even. FP8 saturates, and the 16-bit types overflow to infinity.
unsigned encode(Type type, float value) {
  const Format format = kFormats[int(type)];
  if (isnan(value)) return format.sign() - 1;
  const int exponent = std::max(int(__builtin_bit_cast(unsigned, value) >> 23 & 0xff) - 127, 1 - format.bias());
  const float units = rintf(ldexpf(fabsf(value), format.mantissa_bits - exponent));
  const float magnitude = ((exponent + format.bias() - 1) << format.mantissa_bits) + units;
  const unsigned limit = format.largest + (type == Type::BF16 || type == Type::F16);
  return unsigned(std::min(magnitude, float(limit))) | (signbit(value) ? format.sign() : 0);
}

}  // namespace emulator
