#include "communicator/status/report.h"

namespace wigwag::detail::status {

void RankReport::shiftClock(Clock::duration offset) {
  numbers.madeAt += offset;
  for (GroupReport& group : groups) {
    for (CallRecord& call : group.calls) {
      call.begin += offset;
      if (call.end != Clock::time_point()) call.end += offset;
    }
  }
}

void RankReport::write(WireWriter& writer) const {
  writer.put(numbers).putString(hostName).putList(contacts).put(groups.size()).put(links.size());
  for (const GroupReport& group : groups) {
    writer.put(group.numbers).putString(group.label).putString(group.failure).putString(group.call);
    writer.putList(group.messageWaits).putList(group.calls).putList(group.expected);
  }
  for (const LinkReport& link : links)
    writer.put(link.numbers).putString(link.transport).putString(link.whyDown);
}

RankReport RankReport::read(WireReader& reader) {
  RankReport report{
      reader.get<Numbers>(), reader.getString(), {}, {}, reader.getList<std::uint64_t>()};
  auto groups = reader.get<std::size_t>();
  auto links = reader.get<std::size_t>();
  for (; groups > 0; --groups) {
    report.groups.push_back({reader.get<GroupReport::Numbers>(), reader.getString(),
                             reader.getString(), reader.getString(), reader.getList<MessageWait>(),
                             reader.getList<CallRecord>(), reader.getList<int>()});
  }
  for (; links > 0; --links)
    report.links.push_back(
        {reader.get<LinkReport::Numbers>(), reader.getString(), reader.getString()});
  return report;
}

}  // namespace wigwag::detail::status
