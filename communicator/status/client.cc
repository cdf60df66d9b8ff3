#include "communicator/status/client.h"

#include <fmt/core.h>
#include <wigwag/version.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <set>

#include "core/log.h"
#include "core/os/socket.h"
#include "transport/connect/framed_socket.h"

namespace wigwag::detail::status {
namespace {

using connect::FrameType;

// One rank is asked at a time, since its answer shows which others are in the same job.
class StatusClient {
 public:
  // A rank counts as frozen once it has been silent for `silenceLimit`. Half of that time is left
  // for asking the others.
  StatusClient(bool wantsCalls, Clock::duration silenceLimit)
      : wantsCalls_(wantsCalls), silenceLimit_(silenceLimit) {}

  std::vector<std::vector<RankReport>> run(const std::vector<connect::Endpoint>& wanted) {
    for (const connect::Endpoint& mesh : wanted) dial(mesh, /*isWanted=*/true);
    Deadline dialOthers = Clock::now() + silenceLimit_ / 2;
    for (Deadline nextPing = Clock::now() + timing::kStatusPingInterval; !isOver();) {
      if (asked_ == nullptr) askNext();
      poller_.wait(nextPing);
      poller_.dispatch();
      const Clock::time_point now = Clock::now();
      if (asked_ != nullptr && (!asked_->connection || isSilent(*asked_))) asked_ = nullptr;
      if (now < nextPing) continue;
      nextPing = now + timing::kStatusPingInterval;
      if (asked_ != nullptr) {
        asked_->connection->send(FrameType::kStatusPing);
      } else if (now >= dialOthers) {
        dialOthers = Deadline::max();
        for (const connect::Endpoint& mesh : connect::Endpoint::ofThisHost())
          dial(mesh, /*isWanted=*/false);
      }
    }
    for (const Mesh& mesh : meshes_) {
      if (isMissing(mesh)) jobs_.push_back({frozen(mesh.endpoint)});
    }
    return std::move(jobs_);
  }

 private:
  struct Mesh {
    connect::Endpoint endpoint;
    bool isWanted = false;
    bool hasEnded = false;
    bool hasAnswered = false;
    bool wasAsked = false;
    Clock::time_point heardAt = Clock::now();
    std::unique_ptr<connect::FramedSocket> connection{};
  };

  bool isSilent(const Mesh& mesh) const { return Clock::now() - mesh.heardAt > silenceLimit_; }

  // The backlog of one that has long been frozen is full.
  void dial(const connect::Endpoint& endpoint, bool isWanted) {
    if (!dialled_.emplace(endpoint.pid, endpoint.id).second || heardOf_.contains(endpoint.id))
      return;
    os::FileDescriptor socket = os::startConnect(endpoint.statusAddress());
    if (socket ? !os::isSameUser(socket) : errno != EAGAIN) return;
    Mesh& mesh = meshes_.emplace_back(Mesh{endpoint, isWanted});
    if (!socket) return;
    mesh.connection = std::make_unique<connect::FramedSocket>(
        poller_, std::make_unique<connect::SocketStream>(std::move(socket)),
        /*isTcp=*/false);
    mesh.connection->onReadable([this, &mesh] { read(mesh); });
    mesh.connection->send(FrameType::kStatusPing);
  }

  void read(Mesh& mesh) {
    constexpr std::size_t kLongestAnswer = std::size_t{1} << 31;
    mesh.heardAt = Clock::now();
    std::optional<connect::Frame> frame;
    try {
      frame = mesh.connection->receive(kLongestAnswer);
    } catch (const connect::StreamEnded&) {
      mesh.hasEnded = true;
      mesh.connection.reset();
    }
    if (!frame) return;
    mesh.hasAnswered = true;
    if (frame->type != FrameType::kStatus) return;
    if (asked_ == &mesh) asked_ = nullptr;
    if (!heardOf_.contains(mesh.endpoint.id)) takeAnswer(mesh, frame->payload);
  }

  void takeAnswer(Mesh& from, std::string_view answer) {
    WireReader reader(answer);
    if (const std::string version = reader.getString(); version != WIGWAG_VERSION) {
      from.hasEnded = true;
      return writeLog(
          LogLevel::kWarn,
          fmt::format("process {} runs Wigwag {}, so ask it with that version and not with {}",
                      from.endpoint.pid, version, WIGWAG_VERSION));
    }
    std::vector<RankReport> reports;
    std::set<std::uint64_t> ranks;
    while (!reader.atEnd()) ranks.insert(reports.emplace_back(RankReport::read(reader)).numbers.id);
    const auto isWantedHere = [&](const Mesh& mesh) {
      return isMissing(mesh) && ranks.contains(mesh.endpoint.id);
    };
    if (std::ranges::any_of(meshes_, isWantedHere)) jobs_.push_back(std::move(reports));
    heardOf_.merge(ranks);
  }

  bool isMissing(const Mesh& mesh) const {
    return mesh.isWanted && !mesh.hasEnded && !heardOf_.contains(mesh.endpoint.id);
  }
  bool canBeAsked(const Mesh& mesh) const {
    return mesh.connection && mesh.hasAnswered && !mesh.wasAsked &&
           !heardOf_.contains(mesh.endpoint.id);
  }

  void askNext() {
    const auto next =
        std::ranges::find_if(meshes_, [&](const Mesh& mesh) { return canBeAsked(mesh); });
    if (next == meshes_.end()) return;
    asked_ = &*next;
    asked_->wasAsked = true;
    asked_->heardAt = Clock::now();
    asked_->connection->send(FrameType::kStatus,
                             WireWriter().put<std::uint8_t>(wantsCalls_).bytes());
  }

  bool isOver() const {
    if (std::ranges::none_of(meshes_, [&](const Mesh& mesh) { return isMissing(mesh); }))
      return true;
    return asked_ == nullptr && std::ranges::none_of(meshes_, [&](const Mesh& mesh) {
             return canBeAsked(mesh) || (!mesh.hasEnded && !mesh.hasAnswered && !isSilent(mesh));
           });
  }

  static RankReport frozen(const connect::Endpoint& mesh) {
    RankReport report;
    report.numbers.id = mesh.id;
    report.numbers.pid = mesh.pid;
    report.numbers.state = RankState::kFrozen;
    report.hostName = os::hostName();
    return report;
  }

  const bool wantsCalls_;
  const Clock::duration silenceLimit_;
  connect::Poller poller_;
  std::list<Mesh> meshes_;  // the wanted ones first
  std::set<std::pair<int, std::uint64_t>> dialled_;
  std::set<std::uint64_t> heardOf_;
  Mesh* asked_ = nullptr;
  std::vector<std::vector<RankReport>> jobs_;
};

}  // namespace

std::vector<std::vector<RankReport>> askJobsOf(const std::vector<connect::Endpoint>& wanted,
                                               bool wantsCalls, Clock::duration silenceLimit) {
  return StatusClient(wantsCalls, silenceLimit).run(wanted);
}

}  // namespace wigwag::detail::status
