// A peer whose calls do nothing, so its results are wrong. FAULT=throw or FAULT=kill makes rank 1
// fail in its first call instead, and FAULT=hang does not. Then the others wait in it for ever.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "benchmarks/contender.h"

namespace {

class FaultyPeer final : public wigwag::bench::Contender {
 public:
  explicit FaultyPeer(int rank) : rank_(rank) {}

  std::string name() const override { return "faulty"; }
  std::string version() const override { return "for tests"; }
  std::string prepare(const wigwag::bench::Call&) override { return {}; }
  void barrier() override {}

  void run(void*, void*) override {
    const char* fault = std::getenv("FAULT");
    if (fault == nullptr) return;
    std::fputs("inside the faulty peer\n", stderr);
    if (rank_ == 1 && fault == std::string_view("throw")) throw std::runtime_error("out of luck");
    if (rank_ == 1 && fault == std::string_view("kill")) std::raise(SIGKILL);
    sleep(kForEver);
  }

 private:
  static constexpr unsigned kForEver = 900;  // seconds: longer than the test may take
  int rank_;
};

}  // namespace

wigwag::bench::Contender* wigwagBenchPeer(const wigwag::bench::Job& job) {
  return new FaultyPeer(job.rank);
}
