// The choice of a rank's nearest devices, on a host that is described to hwloc in a file.

#include <gmock/gmock.h>
#include <sched.h>

#include <cstdlib>
#include <fstream>

#include "test/transport/verbs/fabric.h"

namespace wigwag::detail::verbs {
namespace {

using testing::HasSubstr;
using testing::Not;

// As hwloc writes a set: words of 32 bits, the highest first.
std::string setOf(const std::vector<int>& members) {
  std::vector<std::uint32_t> words(static_cast<std::size_t>(std::ranges::max(members)) / 32 + 1);
  for (const int member : members) words[member / 32] |= 1U << member % 32;
  std::string text;
  for (const std::uint32_t word : words) text = fmt::format(",0x{:08x}{}", word, text);
  return text.substr(1);
}

std::string setsOf(const std::vector<int>& cores, const std::vector<int>& nodes) {
  return fmt::format(R"(cpuset="{0}" complete_cpuset="{0}" nodeset="{1}" complete_nodeset="{1}")",
                     setOf(cores), setOf(nodes));
}

std::string packageOf(int node, int core, const std::vector<std::string>& devices) {
  std::string text = fmt::format(
      R"(<object type="Package" os_index="{0}" {2}><object type="NUMANode" os_index="{0}" {2}/>)"
      R"(<object type="PU" os_index="{1}" {2}/>)",
      node, core, setsOf({core}, {node}));
  for (const std::string& name : devices)
    text += fmt::format(R"(<object type="OSDev" name="{}" osdev_type="3"/>)", name);
  return text + "</object>";
}

// This thread's core is in the package of roce1.
class ModelLocality : public test::ModelTest {
 protected:
  ModelLocality() {
    const int core = sched_getcpu();
    const int other = CPU_SETSIZE - 1;
    const std::string file = folder_.path / "host.xml";
    std::ofstream(file) << R"(<?xml version="1.0" encoding="UTF-8"?>)"
                           "\n"
                           R"(<topology version="2.0">)"
                        << R"(<object type="Machine" os_index="0" )"
                        << setsOf({core, other}, {0, 1}) << ">" << packageOf(0, core, {"roce1"})
                        << packageOf(1, other, {"roce0", "roce0b", "ib0"})
                        << "</object></topology>\n";
    setenv("HWLOC_XMLFILE", file.c_str(), 1);
  }
  ~ModelLocality() override { unsetenv("HWLOC_XMLFILE"); }

  test::TemporaryFolder folder_;
};

TEST_F(ModelLocality, ALinkUsesTheNearestDevicesUnlessOthersAreNamed) {
  EXPECT_EQ(test::railsBetween({"", ""}),
            "roce1:2 RoCE v2 10.0.1.1 (GID 3) to roce1:2 RoCE v2 10.0.1.1 (GID 3), MTU 4096");
  EXPECT_THAT(test::railsBetween({"roce0,roce1", "roce0,roce1"}),
              testing::ContainsRegex("roce0.*roce1"));
}

TEST_F(ModelLocality, FarDevicesServeIfTheNearOnesFail) {
  model_.failConnects("roce1", 100);
  EXPECT_THAT(test::railsBetween({"", ""}),
              testing::AllOf(HasSubstr("roce0"), Not(HasSubstr("roce1"))));
}

}  // namespace
}  // namespace wigwag::detail::verbs
