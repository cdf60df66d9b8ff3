#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "communicator/status/report.h"
#include "transport/mesh/mesh.h"

namespace wigwag::detail::status {

// Stands in a control message where a group's identity would. No group has it.
inline constexpr std::uint64_t kStatusChannel = 1;

// Gathers a report from every rank of a job. Only the mesh's thread uses it.
//
// A query floods the control connections that the groups hold anyway. Each rank sends its report to
// the rank that it first got the query from, which passes it on in the same way. Nothing waits for
// a subtree, and a frozen rank passes no query on, so it holds up no other rank's report. Its
// neighbours report it, each with the groups that they share, so the origin waits for all of them.
class Collector {
 public:
  struct Query {
    std::uint64_t id = 0;
    std::uint64_t origin = 0;
    // These bound each rank's report, so that all of them together stay small.
    std::uint32_t mostCalls = 0;
    std::uint32_t mostLinks = 0;
    // Of those that several ranks start together, only that of the lowest origin is answered.
    std::uint64_t isForWarning = 0;
  };

  // What it needs of its rank.
  class Reporter {
   public:
    virtual ~Reporter() = default;

    // The neighbours in all groups.
    virtual std::vector<mesh::Peer*> contacts() const = 0;
    virtual RankReport reportSelf(const Query& query) const = 0;
    virtual RankReport reportSilent(const mesh::Peer& contact) const = 0;
    // Another rank is looking into a stall.
    virtual void onWarningQuery() = 0;
  };

  // The times in the reports are on this rank's clock.
  using OnDone = std::function<void(std::vector<RankReport>)>;

  Collector(mesh::Mesh& mesh, Reporter& reporter) : mesh_(mesh), reporter_(reporter) {}

  // `onDone` is never called if a rival wins.
  void start(Query query, OnDone onDone);

  void onMessage(mesh::Peer& from, WireReader& body);
  // Returns when it next has work.
  Deadline onTick(Clock::time_point now);

 private:
  enum class Message : std::uint8_t { kQuery, kReport };

  // One query, at one rank. Ranks are held by identity, since a peer may be forgotten.
  struct Round {
    Query query;
    std::uint64_t parent = 0;  // 0 at the origin
    Clock::time_point since = Clock::now();
    std::set<std::uint64_t> told;
    std::set<std::uint64_t> unanswered;

    // At the origin.
    OnDone onDone;
    std::vector<RankReport> reports;
    std::set<std::uint64_t> running;  // those whose own report has come
    // Of each other rank, how many of those that list it as a contact have yet to report it.
    std::map<std::uint64_t, int> missing;
    Deadline giveUpAt = since;
  };

  void onQuery(mesh::Peer& from, const Query& query);
  bool winsElection(const Query& query);
  void join(const Query& query, std::uint64_t parent, OnDone onDone);
  static void tell(Round& round, mesh::Peer& peer);
  void passOn(Round& round, RankReport report, std::uint8_t hopsLeft);

  mesh::Mesh& mesh_;
  Reporter& reporter_;
  std::map<std::uint64_t, Round> rounds_;
  // Of the latest queries. A rank that was frozen passes old ones on, which must not start anew.
  std::deque<std::uint64_t> seen_;
  std::uint64_t lowestOrigin_ = 0;
  Deadline electionEnd_;
};

}  // namespace wigwag::detail::status
