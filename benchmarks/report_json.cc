#include <nlohmann/json.hpp>

#include "benchmarks/report.h"

namespace wigwag::bench {
namespace {

using Json = nlohmann::ordered_json;

Json jsonOf(const Row& row, const Score& score) {
  Json json;
  json["time_us"] = score.time * 1e6;
  json["algbw_gb_s"] = row.algbw(score);
  json["busbw_gb_s"] = row.busbw(score);
  json["p50_us"] = score.p50 * 1e6;
  json["p99_us"] = score.p99 * 1e6;
  json["calls_per_round"] = score.callsPerRound;
  json["wrong"] = score.wrong ? Json(*score.wrong) : Json();
  return json;
}

Json jsonOf(const Sweep& sweep) {
  const Call& call = sweep.call;
  Json json;
  json["collective"] = nameOf(call.collective);
  json["type"] = nameOf(call.type);
  json["op"] = reduces(call.collective) ? Json(nameOf(call.op)) : Json();
  json["root"] = hasRoot(call.collective) ? Json(call.root) : Json();
  json["in_place"] = call.inPlace;
  json["absent"] = sweep.absences;
  json["speedup"] = Json::object();
  for (std::size_t peer = 1; peer < sweep.contenders.size(); ++peer) {
    json["speedup"][sweep.contenders[peer]] = sweep.speedup(peer);
  }
  for (const Row& row : sweep.rows) {
    Json entry;
    entry["bytes"] = row.bytes;
    entry["count"] = row.count;
    for (std::size_t i = 0; i < row.scores.size(); ++i) {
      Json& score = entry[sweep.contenders[i]] = jsonOf(row, row.scores[i]);
      if (i > 0) score["speedup"] = row.speedup(i);
    }
    json["rows"].push_back(entry);
  }
  return json;
}

}  // namespace

std::string toJson(const Report& report, const Settings& settings) {
  Json json;
  json["ranks"] = report.ranks;
  json["threads"] = settings.threads;
  json["device"] = report.device;
  json["graph"] = settings.graph;
  json["buffers"] = nameOf(settings.buffers);
  json["shared"] = settings.isShared;
  json["rounds"] = settings.rounds;
  for (const auto& version : report.versions) json["versions"][version.contender] = version.text;
  json["variables"] = report.variables;
  for (const Sweep& sweep : report.sweeps) json["sweeps"].push_back(jsonOf(sweep));
  json["correct"] = settings.check ? Json(!report.hasWrongResult()) : Json();
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace wigwag::bench
