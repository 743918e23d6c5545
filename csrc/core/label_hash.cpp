// CatBoost keeps the low half of a label's CityHash64, in version 1.0 of Pike and Alakuijala's
// function. Later versions, which are the ones that libraries offer, give other values.
#include "core/label_hash.h"

#include <bit>

namespace deeptlf {
namespace {

using std::rotr;
using Word = uint64_t;

constexpr Word k0 = 0xC3A5C85C97CB3127, k1 = 0xB492B66FBE98F273, k2 = 0x9AE16A3B2F90404F,
               k3 = 0xC949D7C7509E6557, kPair = 0x9DDFEA08EB382D69;

struct Two {
  Word low, high;
};

// Little-endian words, counted from a place in the text.
template <int Size = 8>
struct Words {
  const uint8_t* from;

  Word operator[](int index) const {
    Word word = 0;
    for (int i = 0; i < Size; ++i) word |= Word(from[index * Size + i]) << 8 * i;
    return word;
  }
};

Word stirred(Word value) { return value ^ value >> 47; }

Word paired(Word low, Word high) {
  return stirred((high ^ stirred((low ^ high) * kPair)) * kPair) * kPair;
}

Word of_short(const uint8_t* text, Word size) {
  const Words<> head{text}, tail{text + size};
  if (size > 16) {
    const Word a = head[0] * k1, b = head[1], c = tail[-1] * k2;
    return paired(rotr(a - b, 43) + rotr(c, 30) + tail[-2] * k0, a + rotr(b ^ k3, 20) - c + size);
  }
  if (size > 8) return paired(head[0], rotr(tail[-1] + size, int(size))) ^ tail[-1];
  if (size > 3) return paired(size + 8 * Words<4>{text}[0], Words<4>{text + size}[-1]);
  if (!size) return k2;
  return stirred((text[0] + 256 * text[size / 2]) * k2 ^ (size + 4 * text[size - 1]) * k3) * k2;
}

Word of_medium(const uint8_t* text, Word size) {
  auto half = [](Word start, Words<> rest) -> Two {
    const Word total = start + rest[1] + rest[2];
    const Word turns = rotr(start + rest[3], 52) + rotr(start, 37) + rotr(start + rest[1], 7);
    return {total + rest[3], turns + rotr(total, 31)};
  };
  const Words<> head{text}, tail{text + size - 32};
  const Two v = half(head[0] + (size + tail[2]) * k0, head), w = half(head[2] + tail[0], tail);
  return stirred(stirred((v.low + w.high) * k2 + (w.low + v.high) * k0) * k0 + v.high) * k2;
}

Word of_long(const uint8_t* text, Word size) {
  auto absorb = [](const uint8_t* from, Word a, Word b) -> Two {
    const Words<> words{from};
    const Word first = a + words[0], total = first + words[1] + words[2];
    return {total + words[3], rotr(b + first + words[3], 21) + rotr(total, 44) + first};
  };
  const Words<> tail{text + size - 64};
  Word y = tail[6] ^ k1;
  Two v = absorb(tail.from, size, y), w = absorb(tail.from + 32, size * k1, k0);
  Word z = (tail[1] ^ k0) + stirred(v.high) * k1;
  Word x = rotr(z + Words<>{text}[0], 39) * k1;
  y = rotr(y, 33) * k1;
  for (const uint8_t* block = text; block < tail.from; block += 64) {
    const Words<> words{block};
    const Word mixed = rotr(x + y + v.low + words[2], 37) * k1 ^ w.high;
    y = rotr(y + v.high + words[6], 42) * k1 ^ v.low;
    x = rotr(z ^ w.low, 33), z = mixed;
    v = absorb(block, v.high * k1, z + w.low);
    w = absorb(block + 32, x + w.high, y);
  }
  return paired(paired(v.low, w.low) + stirred(y) * k1 + z, paired(v.high, w.high) + x);
}

}  // namespace

int32_t label_hash(std::string_view text) {
  const auto of = text.size() <= 32 ? of_short : text.size() <= 64 ? of_medium : of_long;
  return int32_t(of(reinterpret_cast<const uint8_t*>(text.data()), text.size()));
}

}  // namespace deeptlf
