#include <wigwag/call_label.h>

#include <utility>

namespace wigwag {
namespace {

thread_local CallLabel labelOfThisThread;

}  // namespace

CallLabel CallLabel::current() noexcept { return labelOfThisThread; }

ScopedCallLabel::ScopedCallLabel(CallLabel label) noexcept
    : outer_(std::exchange(labelOfThisThread, label)) {}

ScopedCallLabel::~ScopedCallLabel() { labelOfThisThread = outer_; }

}  // namespace wigwag
