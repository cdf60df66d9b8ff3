#pragma once

#include "gloo_cuda/devices/device.h"

namespace wigwag::detail::gpu::devices {

// For a rank with host buffers among ranks with GPU buffers. It has no streams: each call does its
// work at once, on the caller's thread.
class HostDevice : public Device {
 public:
  HostDevice();

  const DeviceInfo& info() const override { return info_; }

  Memory allocate(std::size_t bytes) override;
  Memory pin(Memory host, std::size_t /*bytes*/) override { return host; }
  std::string exportMemory(const Memory& memory) override;
  Memory importMemory(const std::string& handle) override;
  Reach reach(const void* /*address*/) override { return Reach::kDirect; }

  StreamState inspect(Stream /*stream*/) override { return {.id = 1}; }
  void launch(const KernelLaunch& launch, int blocks, Stream stream) override;
  void copyMessage(const protocol::MessageCopy& copy, int blocks, Stream stream) override;
  void requireRunnable(const KernelPlan& plan) override;
  void runReduceTask(protocol::ReduceTask* task, const KernelPlan& plan, int blocks,
                     Stream stream) override;
  void upload(Word* to, std::span<const Word> words, Stream stream) override;
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override;
  void runOnWords(std::span<const WordOperation> operations, Stream stream) override;
  const nccl::NcclApi& loadNccl() override;

  // No stream is ever being captured.
  void markCapture(Stream /*stream*/) override {}
  void awaitCaptureMark(Stream /*stream*/) override {}
  void attachToCapture(Stream /*stream*/, std::function<void()> onRelease) override { onRelease(); }

  bool isIdle(Stream /*stream*/) override { return true; }
  bool isLost() noexcept override { return false; }

 private:
  DeviceInfo info_;
};

}  // namespace wigwag::detail::gpu::devices
