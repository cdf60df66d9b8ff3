#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace wigwag::detail::control {

// Bruck's allgather of byte strings, between neighbours only. In the step of distance d, a rank
// sends the d parts that it holds to rank - d, and gets the next d from rank + d. So it takes
// log2 N steps. It may be run again and again, since each sender's parts arrive in order.
class Allgather {
 public:
  struct Message {
    int to;
    std::string bytes;
  };

  Allgather(int rank, int size) : rank_(rank), size_(static_cast<std::size_t>(size)) {}

  // Parts are told apart only by their order, so a run never restarts. If the last one is still
  // open, as after a wait that threw, it goes on and `part` is dropped.
  void start(std::string part);
  // A message may come before `start`.
  void receive(int sender, std::string_view bytes);
  // Due after each of the two above.
  std::vector<Message> advance();

  // The rank whose parts it lacks, while it runs.
  std::optional<int> awaited() const;
  // All parts by rank, once nothing is awaited.
  std::vector<std::string> takeParts();

 private:
  int rankAt(std::size_t distance) const;

  const int rank_;
  const std::size_t size_;
  std::vector<std::string> held_;  // those of this rank and the ranks after it
  bool hasSent_ = false;           // in the present step
  std::map<int, std::deque<std::string>> arrived_;
};

}  // namespace wigwag::detail::control
