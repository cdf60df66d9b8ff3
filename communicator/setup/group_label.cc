#include "communicator/setup/group_label.h"

#include <fmt/core.h>

#include <utility>

#include "core/names.h"

namespace wigwag::detail::setup {

GroupLabel GroupLabel::ofSubgroup(std::span<const int> ranks) const {
  std::vector<int> globalRanks;
  for (const int rank : ranks) globalRanks.push_back(globalRank(rank));
  return GroupLabel(std::move(globalRanks));
}

GroupLabel GroupLabel::ofSurvivors(std::span<const int> ranks) const {
  GroupLabel label = globalRanks_.empty() ? GroupLabel() : ofSubgroup(ranks);
  label.name_ = name_;
  return label;
}

GroupLabel GroupLabel::ofGrown() const {
  GroupLabel label;
  label.name_ = name_;
  return label;
}

GroupLabel GroupLabel::ofGpuGroup() const {
  GroupLabel label = *this;
  label.isForGpu_ = true;
  return label;
}

void GroupLabel::setName(std::string name) const {
  const MutexLock lock(name_->mutex);
  name_->text = std::move(name);
}

std::string GroupLabel::describe() const {
  constexpr std::size_t kMostListed = 8;
  const std::span ranks(globalRanks_);
  std::string list =
      fmt::format("[{}]", joinNumbers(ranks.first(std::min(ranks.size(), kMostListed)), ", "));
  if (ranks.size() > kMostListed)
    list = fmt::format("[{}, ..., {}] of {}", joinNumbers(ranks.first(3), ", "), ranks.back(),
                       ranks.size());
  const MutexLock lock(name_->mutex);
  if (name_->text.empty()) return ranks.empty() ? "" : list;
  return fmt::format("\"{}\"{}", name_->text, ranks.empty() ? "" : " " + list);
}

}  // namespace wigwag::detail::setup
