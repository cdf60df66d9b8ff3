#include "communicator/control/rank_set.h"

#include <algorithm>
#include <bit>

namespace wigwag::detail::control {

RankSet::RankSet(std::span<const int> ranks) {
  for (const int rank : ranks) {
    auto word = std::ranges::lower_bound(words_, rank / kBits, {}, &Word::index);
    if (word == words_.end() || word->index != rank / kBits)
      word = words_.insert(word, {rank / kBits, 0});
    word->bits |= std::uint64_t{1} << rank % kBits;
  }
}

RankSet RankSet::all(int size) {
  RankSet set;
  for (int first = 0; first < size; first += kBits)
    set.words_.push_back({first / kBits, ~std::uint64_t{0} >> std::max(0, first + kBits - size)});
  return set;
}

int RankSet::size() const {
  int count = 0;
  for (const Word& word : words_) count += std::popcount(word.bits);
  return count;
}

bool RankSet::contains(int rank) const {
  const auto word = std::ranges::lower_bound(words_, rank / kBits, {}, &Word::index);
  return word != words_.end() && word->index == rank / kBits &&
         (word->bits >> rank % kBits & 1) != 0;
}

bool RankSet::includes(const RankSet& other) const {
  auto own = words_.begin();
  for (const Word& word : other.words_) {
    while (own != words_.end() && own->index < word.index) ++own;
    if (own == words_.end() || own->index != word.index || (word.bits & ~own->bits) != 0)
      return false;
  }
  return true;
}

std::vector<int> RankSet::ranks() const {
  std::vector<int> ranks;
  for (const Word& word : words_) {
    for (std::uint64_t bits = word.bits; bits != 0; bits &= bits - 1)
      ranks.push_back(word.index * kBits + std::countr_zero(bits));
  }
  return ranks;
}

bool RankSet::merge(const RankSet& other) {
  if (includes(other)) return false;
  std::vector<Word> merged;
  merged.reserve(std::max(words_.size(), other.words_.size()));
  auto own = words_.begin();
  for (Word word : other.words_) {
    while (own != words_.end() && own->index < word.index) merged.push_back(*own++);
    if (own != words_.end() && own->index == word.index) word.bits |= own++->bits;
    merged.push_back(word);
  }
  merged.insert(merged.end(), own, words_.end());
  words_ = std::move(merged);
  return true;
}

RankSet operator-(const RankSet& one, const RankSet& other) {
  RankSet rest;
  auto taken = other.words_.begin();
  for (RankSet::Word word : one.words_) {
    while (taken != other.words_.end() && taken->index < word.index) ++taken;
    if (taken != other.words_.end() && taken->index == word.index) word.bits &= ~taken->bits;
    if (word.bits != 0) rest.words_.push_back(word);
  }
  return rest;
}

void RankSet::write(WireWriter& writer) const {
  writer.put(static_cast<std::uint32_t>(words_.size()));
  for (const Word& word : words_) writer.put(word.index).put(word.bits);
}

RankSet RankSet::read(WireReader& reader, int size) {
  RankSet set;
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left) {
    const Word word{reader.get<int>(), reader.get<std::uint64_t>()};
    const int previous = set.empty() ? -1 : set.words_.back().index;
    const std::int64_t end = std::int64_t{word.index} * kBits + kBits - std::countl_zero(word.bits);
    if (word.index <= previous || word.bits == 0 || end > size)
      throw Error("another rank named a rank that does not exist");
    set.words_.push_back(word);
  }
  return set;
}

}  // namespace wigwag::detail::control
