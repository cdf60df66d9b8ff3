// Writes the Trace Event format. A rank is a process, and each of its groups a thread.

#include <algorithm>
#include <map>

#include "communicator/status/json_text.h"
#include "communicator/status/render.h"
#include "core/names.h"

namespace wigwag::detail::status {
namespace {

// On a GPU all ranks end a call together, so there an arrival counts from the call's end.
Clock::duration originOf(const GroupReport& group, const CallRecord& call) {
  return group.numbers.isTimedOnDevice ? call.end.time_since_epoch() : Clock::duration();
}

// Who came last to one collective, and when.
struct LastArrival {
  const JobReport::Rank* rank = nullptr;
  Clock::time_point time = Clock::time_point::min();
  int known = 0;  // the members whose arrival is known, or is known to be still to come
};

std::map<std::uint64_t, LastArrival> lastArrivalsIn(const JobReport::Group& group) {
  std::map<std::uint64_t, LastArrival> arrivals;
  const auto note = [](LastArrival& last, const JobReport::Rank* rank, Clock::time_point time) {
    last = time > last.time ? LastArrival{rank, time, last.known + 1}
                            : LastArrival{last.rank, last.time, last.known + 1};
  };
  for (const auto& [index, member] : group.members) {
    for (const CallRecord& call : member.report->calls) {
      if (call.kind == CallRecord::Kind::kCollective)
        note(arrivals[call.sequence], member.rank, call.begin - originOf(*member.report, call));
    }
  }
  std::uint64_t latest = 0;
  for (const auto& [index, member] : group.members)
    latest = std::max(latest, member.report->numbers.entered);
  for (const auto& [index, member] : group.members) {
    // One that does not answer is taken to hold up the latest call.
    const std::uint64_t first =
        member.rank->isRunning() ? member.report->numbers.entered + 1 : latest;
    for (auto call = arrivals.lower_bound(first); call != arrivals.end(); ++call)
      note(call->second, member.rank, Clock::time_point::max());
  }
  return arrivals;
}

class TraceWriter {
 public:
  explicit TraceWriter(const JobReport& job) : job_(job) {
    for (const JobReport::Rank& rank : job.ranks) {
      for (const GroupReport& group : rank.groups) {
        for (const CallRecord& call : group.calls) zero_ = std::min(zero_, call.begin);
      }
      const JsonObject ofRank = JsonObject().add("ph", "M").add("pid", processOf(rank));
      addName(ofRank, "process_name", rank.identify());
      events_.push_back(JsonObject(ofRank)
                            .add("name", "process_sort_index")
                            .add("args", JsonObject().add("sort_index", rank.rank)));
    }
    thread_ = static_cast<int>(job.ranks.size());
    for (const JobReport::Group& group : job.groups) {
      const std::map<std::uint64_t, LastArrival> arrivals = lastArrivalsIn(group);
      for (const auto& [index, member] : group.members) {
        if (member.report->calls.empty()) continue;
        process_ = processOf(*member.rank);
        addName(JsonObject().add("ph", "M").add("pid", process_).add("tid", ++thread_),
                "thread_name", group.name);
        for (const CallRecord& call : member.report->calls) {
          call.kind == CallRecord::Kind::kCollective
              ? addCollective(group, member, call, arrivals.at(call.sequence))
              : addMessage(group, call);
        }
      }
    }
  }

  std::string text() const { return JsonObject().add("traceEvents", events_).text(); }

 private:
  // Perfetto takes process 0 for the kernel.
  int processOf(const JobReport::Rank& rank) const {
    return static_cast<int>(&rank - job_.ranks.data()) + 1;
  }

  // In quarters, which a double holds exactly, so that no rounding pushes a slice out of its
  // parent.
  double microsecondsOf(Clock::time_point time) const {
    constexpr std::chrono::nanoseconds kQuarter(250);
    const auto quarters = (time - zero_) / kQuarter;
    return static_cast<double>(quarters) / 4;
  }

  void addName(JsonObject event, std::string_view what, std::string_view name) {
    events_.push_back(event.add("name", what).add("args", JsonObject().add("name", name)));
  }

  JsonObject& addEvent(std::string_view phase, std::string_view category, std::string_view name,
                       Clock::time_point time) {
    return events_.emplace_back()
        .add("ph", phase)
        .add("cat", category)
        .add("name", name)
        .add("pid", process_)
        .add("tid", thread_)
        .add("ts", microsecondsOf(time));
  }

  JsonObject& addSlice(std::string_view category, std::string_view name, Clock::time_point begin,
                       Clock::time_point end) {
    return addEvent("X", category, name, begin)
        .add("dur", microsecondsOf(end) - microsecondsOf(begin));
  }

  static JsonObject argumentsOf(const CallRecord& call) {
    return JsonObject().add("count", call.count).add("type", nameOf(call.type));
  }

  void addCollective(const JobReport::Group& group, const JobReport::Member& member,
                     const CallRecord& call, const LastArrival& last) {
    const bool isFinished = call.end != Clock::time_point();
    const Clock::time_point end =
        std::max(call.begin, isFinished ? call.end : member.rank->numbers.madeAt);
    addSlice("collective", nameOf(call.collective), call.begin, end)
        .add("args", argumentsOf(call)
                         .add("call", member.report->numbers.numberOf(call.sequence))
                         .add("finished", isFinished));
    if (last.known < group.size) return;
    const Clock::duration origin = originOf(*member.report, call);
    const Clock::time_point allCame =
        std::clamp(last.time, call.begin - origin, end - origin) + origin;
    if (microsecondsOf(allCame) > microsecondsOf(call.begin))
      addSlice("waiting", fmt::format("waiting for rank {}", last.rank->rank), call.begin, allCame);
    if (microsecondsOf(end) > microsecondsOf(allCame)) addSlice("moving", "moving", allCame, end);
  }

  // Messages overlap, so they are asynchronous events.
  void addMessage(const JobReport::Group& group, const CallRecord& call) {
    const auto peer = group.members.find(call.peer);
    const std::string name =
        fmt::format("{} rank {}", call.kind == CallRecord::Kind::kSend ? "send to" : "receive from",
                    peer != group.members.end() ? std::to_string(peer->second.rank->rank) : "?");
    const JsonObject id = JsonObject().add("local", fmt::format("{:#x}", events_.size()));
    addEvent("b", "message", name, call.begin)
        .add("id2", id)
        .add("args", argumentsOf(call).add("group", group.name));
    addEvent("e", "message", name, call.end).add("id2", id);
  }

  const JobReport& job_;
  Clock::time_point zero_ = Clock::time_point::max();
  int process_ = 0;
  int thread_ = 0;
  std::vector<JsonObject> events_;
};

}  // namespace

std::string renderTrace(const JobReport& job) { return TraceWriter(job).text(); }

}  // namespace wigwag::detail::status
