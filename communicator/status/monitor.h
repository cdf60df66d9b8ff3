#pragma once

// status/ shows a running job: who is late, who is stuck, and whether a link is to blame.
//
// Each group's `Activity` times its calls, and its neighbours' tell it its `Lateness`. On a
// request, or after a long wait, a rank's `Monitor` has the `Collector` gather a `RankReport` from
// every rank. A `JobReport` puts those together, findings.h draws the conclusions, and render.h
// writes them out.
//
// The monitor and the collector run on the mesh's thread, so a rank answers whatever its own
// threads are doing. A job that was asked for through <wigwag/status.h> is analysed by the asker.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "communicator/fault/control_router.h"
#include "communicator/mux/multiplexer.h"
#include "communicator/status/collector.h"
#include "communicator/status/pending_groups.h"
#include "core/memory_budget.h"

namespace wigwag::detail::fault {
class GroupHealth;
}

namespace wigwag::detail::status {

// Reports on one rank, serves the programs that ask it, and logs the job's stall warning.
//
// Any rank that has waited too long looks into the stall, unless another has just done so. The one
// that logs the warning looks again sooner than the others would, so they stay quiet.
class Monitor final : private Collector::Reporter {
 public:
  using Multiplexers = std::function<std::vector<std::shared_ptr<mux::Multiplexer>>()>;

  Monitor(mesh::Mesh& mesh, const fault::ControlRouter& router, const PendingGroups& pending,
          const MemoryBudget& budget, Multiplexers multiplexers);

  void onMessage(mesh::Peer& from, WireReader& body) { collector_.onMessage(from, body); }
  void onRequest(std::uint64_t client, std::string_view request);
  // To be called at least with each tick of the groups. The checks for a stall need no other.
  Deadline onTick(Clock::time_point now);
  // Logs the end of the stall, if it is over. Also for when the mesh's thread has stopped.
  void endWarning() noexcept;

 private:
  using Groups = std::vector<std::shared_ptr<fault::GroupHealth>>;

  // A wait of this rank's that depends on particular ranks.
  struct Stall {
    std::optional<std::weak_ptr<fault::GroupHealth>> group;  // nothing while one is being formed
    Clock::time_point begin;  // which tells it from the group's other waits
    Clock::time_point movedAt;
    Clock::duration limit;
  };

  std::vector<mesh::Peer*> contacts() const override;
  RankReport reportSelf(const Collector::Query& query) const override;
  RankReport reportSilent(const mesh::Peer& contact) const override;
  void onWarningQuery() override { lastWarningQuery_ = Clock::now(); }

  Groups groups(const std::function<bool(fault::GroupHealth&)>& isWanted = {}) const;
  std::vector<LinkReport> reportLinks(std::size_t most) const;
  bool isGoingOn(const Stall& stall) const;
  std::optional<Stall> overdueStall(Clock::time_point now) const;
  void checkStalls(Clock::time_point now);
  void warn(const Stall& stall, std::vector<RankReport> reports);

  mesh::Mesh& mesh_;
  const fault::ControlRouter& router_;
  const PendingGroups& pending_;
  const MemoryBudget& budget_;
  const Multiplexers multiplexers_;
  Collector collector_{mesh_, *this};

  Deadline nextCheck_;
  std::optional<Clock::time_point> lastWarningQuery_;
  // The stall that this rank has warned of, and whom that blamed for what.
  std::optional<Stall> warned_;
  std::string warnedOf_;
  std::string latestCause_;
};

}  // namespace wigwag::detail::status
