// wigwag-status shows the running jobs of this user, through <wigwag/status.h>.

#include <fmt/core.h>
#include <getopt.h>
#include <unistd.h>
#include <wigwag/wigwag.h>

#include <array>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <thread>

namespace wigwag::status_tool {
namespace {

constexpr const char* kUsage = R"(Usage: wigwag-status [PID] [OPTION...]

Shows all ranks of your running jobs, and says which rank or link holds them up. Run it on any host
of a job, as the job's user. PID is one of its ranks, or the process that has started them.

  --all              List all groups, ranks and links, and not only those that matter most.
  --json             Print each job as one line of JSON.
  --metrics          Print metrics in Prometheus' text format.
  --trace FILE       Write the latest calls of all ranks as a trace for Perfetto.
  --output FILE      Replace FILE in one step, in place of printing.
  --watch[=SECONDS]  Do it again every 2 seconds until it is interrupted, or as in --watch=5.
  --version          Print the version.

It exits with 1 if it finds no job, and otherwise with 0, whatever the verdict.
)";

constexpr int kUsageStatus = 2;

enum class Format : std::uint8_t { kText, kJson, kMetrics, kTrace };

struct Settings {
  std::optional<int> pid;
  Format format = Format::kText;
  bool listsAll = false;
  std::optional<std::string> output;
  std::optional<double> interval;
};

template <class Number>
Number parsePositive(std::string_view text, std::string_view what) {
  constexpr Number kMost = 1'000'000'000;
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc() && end == text.data() + text.size() && number > 0 && number < kMost)
    return number;
  throw ArgumentError(fmt::format("{} must be a number above 0, but is \"{}\"", what, text));
}

// Nothing if it has done all that was asked for.
std::optional<Settings> parseCommandLine(int count, char** words) {
  static constexpr std::array<option, 9> kOptions{{{"all", no_argument, nullptr, 'a'},
                                                   {"json", no_argument, nullptr, 'j'},
                                                   {"metrics", no_argument, nullptr, 'm'},
                                                   {"trace", required_argument, nullptr, 't'},
                                                   {"output", required_argument, nullptr, 'o'},
                                                   {"watch", optional_argument, nullptr, 'w'},
                                                   {"version", no_argument, nullptr, 'v'},
                                                   {"help", no_argument, nullptr, 'h'}}};
  Settings settings;
  const auto choose = [&](Format format) {
    if (std::exchange(settings.format, format) != Format::kText)
      throw ArgumentError("give only one of --json, --metrics and --trace");
  };
  for (int key = 0; (key = getopt_long(count, words, "h", kOptions.data(), nullptr)) != -1;) {
    if (key == '?') throw ArgumentError("that is not how it is used");
    if (key == 'h' || key == 'v') {
      fmt::print("{}", key == 'h' ? kUsage : "wigwag-status " WIGWAG_VERSION "\n");
      return std::nullopt;
    }
    if (key == 'a') settings.listsAll = true;
    if (key == 'j') choose(Format::kJson);
    if (key == 'm') choose(Format::kMetrics);
    if (key == 't') choose(Format::kTrace);
    if (key == 'w')
      settings.interval = optarg != nullptr ? parsePositive<double>(optarg, "the interval") : 2;
    if ((key == 't' || key == 'o') && std::exchange(settings.output, optarg))
      throw ArgumentError("give only one file");
  }
  if (count - optind > 1) throw ArgumentError("give only one PID");
  if (optind < count) settings.pid = parsePositive<int>(words[optind], "PID");
  return settings;
}

// A reader, such as Prometheus' textfile collector, never sees half of it.
void replaceFile(const std::filesystem::path& path, const std::string& text) {
  namespace fs = std::filesystem;
  const bool isInPlace = fs::exists(path) && !fs::is_regular_file(fs::symlink_status(path));
  const fs::path written =
      isInPlace ? path : fs::path(fmt::format("{}.{}.tmp", path.string(), getpid()));
  std::ofstream file(written);
  file << text;
  file.close();
  if (file) return isInPlace ? void() : fs::rename(written, path);
  const std::string why = std::generic_category().message(errno);
  if (std::error_code ignored; !isInPlace) fs::remove(written, ignored);
  throw Error(fmt::format("cannot write {}: {}", path.string(), why));
}

std::string render(const Settings& settings, const std::vector<JobStatus>& jobs) {
  if (settings.format == Format::kMetrics) return JobStatus::metrics(jobs);
  if (settings.format == Format::kTrace && jobs.size() > 1)
    throw Error(fmt::format("a trace is of one job, but there are {}. Give a PID.", jobs.size()));
  std::string text;
  for (const JobStatus& job : jobs) {
    text += settings.format == Format::kTrace ? job.trace()
            : settings.format == Format::kJson
                ? job.json() + "\n"
                : (text.empty() ? "" : "\n") + job.text(settings.listsAll);
  }
  return text;
}

// Whether it has found a job. With none, old metrics are cleared, but an old trace is kept.
bool showOnce(const Settings& settings) {
  const std::vector<JobStatus> jobs =
      JobStatus::find(settings.pid, settings.format == Format::kTrace ? StatusDetail::kCalls
                                                                      : StatusDetail::kCounts);
  const std::string text = render(settings, jobs);
  if (!settings.output) {
    const bool clearsScreen =
        settings.interval && settings.format == Format::kText && isatty(STDOUT_FILENO) != 0;
    fmt::print("{}{}", clearsScreen ? "\033[H\033[2J" : "", text);
    std::fflush(stdout);
  } else if (!jobs.empty() || settings.format == Format::kMetrics) {
    replaceFile(*settings.output, text);
  }
  return !jobs.empty();
}

int run(const Settings& settings) {
  for (bool hadJob = true;;) {
    const bool hasJob = showOnce(settings);
    if (std::exchange(hadJob, hasJob) && !hasJob) {
      fmt::print(stderr,
                 "wigwag-status: {}. A job is seen only by its own user, and only in its own "
                 "network namespace.\n",
                 settings.pid ? fmt::format("process {} is in no job", *settings.pid)
                              : "you have no job on this host");
    }
    if (!settings.interval || (settings.pid && !hasJob)) return hasJob ? 0 : 1;
    std::this_thread::sleep_for(std::chrono::duration<double>(*settings.interval));
  }
}

}  // namespace
}  // namespace wigwag::status_tool

int main(int count, char** words) try {
  const auto settings = wigwag::status_tool::parseCommandLine(count, words);
  return settings ? wigwag::status_tool::run(*settings) : 0;
} catch (const wigwag::ArgumentError& error) {
  std::fprintf(stderr, "wigwag-status: %s. Try --help.\n", error.what());
  return wigwag::status_tool::kUsageStatus;
} catch (const std::exception& error) {
  std::fprintf(stderr, "wigwag-status: %s\n", error.what());
  return 1;
}
