#include "benchmarks/trial.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <wigwag/error.h>

#include <cmath>
#include <cstring>
#include <set>

#include "benchmarks/launch.h"
#include "benchmarks/report.h"

namespace wigwag::bench {
namespace {

using testing::ElementsAre;

// Stands between the trial and Wigwag. `hook` is given the real call, to make or not.
class Intercepted final : public Contender {
 public:
  using Hook = std::function<void(const Call&, void*, void*, const std::function<void()>&)>;
  Intercepted(Contender& real, Hook hook) : real_(real), hook_(std::move(hook)) {}

  std::string name() const override { return "intercepted"; }
  std::string version() const override { return {}; }
  std::string prepare(const Call& call) override { return real_.prepare(call_ = call); }
  void run(void* input, void* output) override {
    hook_(call_, input, output, [&] { real_.run(input, output); });
  }
  void barrier() override { real_.barrier(); }

 private:
  Contender& real_;
  Hook hook_;
  Call call_;
};

Settings brief(std::size_t calls = 1) {
  Settings settings;
  settings.rounds = 1;
  settings.warmupCalls = 0;
  settings.callsPerRound = calls;
  return settings;
}

void onRanks(int ranks, const std::function<void(Communicator&)>& body) {
  Settings settings;
  settings.spawn = ranks;
  settings.threads = true;
  launch(settings, [&](Communicator& world) {
    body(world);
    return 0;
  });
}

Call callOf(Collective collective, bool inPlace, DataType type = DataType::kFloat32,
            ReduceOp op = ReduceOp::kSum) {
  return {collective, type, op, /*root=*/1, inPlace, 0, 0, {}, {}};
}

Score scoreOf(Communicator& world, const Call& call, std::size_t bytes, const Settings& settings,
              const Intercepted::Hook& hook) {
  const auto device = makeHostDevice(world);
  Workload workload(call, bytes, world.rank(), world.size());
  Intercepted contender(device->wigwag(), hook);
  contender.prepare(workload.call());
  Contender* const only = &contender;
  return Trial(world, *device, workload, settings).run({&only, 1}).front();
}

void honest(const Call&, void*, void*, const std::function<void()>& real) { real(); }
void idle(const Call&, void*, void*, const std::function<void()>&) {}

TEST(Check, CountsOneWrongElementInEveryCollective) {
  onRanks(3, [](Communicator& world) {
    const auto poisonLast = [&](const Call& call, void*, void* output, const auto& real) {
      real();
      if (world.rank() == 1) static_cast<float*>(output)[call.outputCount - 1] *= 1.001F;
    };
    for (std::size_t i = 0; i < kCollectiveNames.size(); ++i) {
      const auto collective = static_cast<Collective>(i);
      if (collective == Collective::kBarrier) continue;
      SCOPED_TRACE(nameOf(collective));
      for (const bool inPlace : {false, true}) {
        const Call call = callOf(collective, inPlace);
        EXPECT_EQ(scoreOf(world, call, 60'000, brief(), honest).wrong, 0);
        EXPECT_EQ(scoreOf(world, call, 60'000, brief(), poisonLast).wrong, 2);  // before and after
        EXPECT_GT(scoreOf(world, call, 24, brief(), idle).wrong, 0);
      }
    }
  });
}

TEST(Check, NoticesAChangedInputAndAShiftedOutput) {
  onRanks(2, [](Communicator& world) {
    const Call call = callOf(Collective::kAllreduce, false);
    const auto changeInput = [](const Call&, void* input, void*, const auto& real) {
      real();
      static_cast<float*>(input)[7] = 0;
    };
    EXPECT_EQ(scoreOf(world, call, 400, brief(), changeInput).wrong, 4);
    const auto repeatFirstHalf = [](const Call&, void*, void* output, const auto& real) {
      real();
      std::memcpy(static_cast<float*>(output) + 8192, output, 8192 * sizeof(float));
    };
    EXPECT_GT(scoreOf(world, call, 65'536, brief(), repeatFirstHalf).wrong, 4 * 8100);
  });
}

TEST(Check, TellsRightFromWrongForEveryTypeAndOperation) {
  onRanks(5, [](Communicator& world) {
    for (int type = 0; type <= static_cast<int>(DataType::kComplex128); ++type) {
      for (int op = 0; op <= static_cast<int>(ReduceOp::kBitXor); ++op) {
        const Call call = callOf(Collective::kAllreduce, true, static_cast<DataType>(type),
                                 static_cast<ReduceOp>(op));
        SCOPED_TRACE(std::string(nameOf(call.type)) + " " + std::string(nameOf(call.op)));
        try {
          EXPECT_EQ(scoreOf(world, call, 4000, brief(), honest).wrong, 0);
          EXPECT_GT(scoreOf(world, call, 4000, brief(), idle).wrong, 100);
        } catch (const ArgumentError& error) {
          EXPECT_THAT(error.what(), testing::HasSubstr("makes no sense"));
        }
      }
    }
  });
}

template <class T>
void expectNormalThroughout(Communicator& world, float least, float most) {
  for (const Collective collective : {Collective::kAllreduce, Collective::kReduce}) {
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kAverage}) {
      std::size_t abnormal = 0;
      const auto inspect = [&](const Call& call, void*, void* output, const auto& real) {
        real();
        for (const T value : std::span(static_cast<T*>(output), call.outputCount)) {
          const float size = std::abs(static_cast<float>(value));
          abnormal += size >= least && size < most ? 0 : 1;
        }
      };
      scoreOf(world, callOf(collective, true, kDataTypeOf<T>, op), 64, brief(300), inspect);
      EXPECT_EQ(abnormal, 0) << nameOf(collective) << " " << nameOf(kDataTypeOf<T>) << " "
                             << nameOf(op);
    }
  }
}

TEST(Buffers, StayFiniteAndNormalOverManyCallsInPlace) {
  onRanks(3, [](Communicator& world) {
    expectNormalThroughout<float>(world, 0x1p-126F, INFINITY);
    expectNormalThroughout<Float16>(world, 0x1p-14F, INFINITY);
    expectNormalThroughout<Float8E4M3>(world, 0x1p-6F, 448);  // where it saturates
  });
}

TEST(Buffers, AreRewrittenOrRotatedOnRequest) {
  onRanks(2, [](Communicator& world) {
    std::set<void*> addresses;
    std::set<float> firstValues;
    std::size_t calls = 0;
    const auto watch = [&](BufferState state) {
      addresses.clear();
      firstValues.clear();
      calls = 0;
      Settings settings = brief(20);
      settings.check = false;
      settings.buffers = state;
      const Score score = scoreOf(world, callOf(Collective::kAllreduce, true), 4096, settings,
                                  [&](const Call&, void* input, void*, const auto& real) {
                                    addresses.insert(input);
                                    firstValues.insert(*static_cast<float*>(input));
                                    ++calls;
                                    real();
                                  });
      EXPECT_FALSE(score.wrong.has_value());
      EXPECT_GE(calls, 40);
      return std::pair(addresses.size(), firstValues.size());
    };
    auto seen = watch(BufferState::kReused);
    EXPECT_EQ(seen, std::pair(std::size_t{1}, calls));
    seen = watch(BufferState::kRewritten);
    EXPECT_EQ(seen, std::pair(std::size_t{1}, std::size_t{1}));
    seen = watch(BufferState::kCold);
    EXPECT_EQ(seen, std::pair(calls, std::size_t{1}));
  });
}

// Runs nothing. Call k of a batch of 100 takes k seconds, times what `slowdown` says.
class ScriptedDevice final : public Device {
 public:
  explicit ScriptedDevice(Communicator& world) : host_(makeHostDevice(world)) {}

  std::string name() const override { return {}; }
  Contender& wigwag() override { return host_->wigwag(); }
  std::size_t cacheBytes() const override { return 0; }
  std::byte* allocate(std::size_t bytes) override { return host_->allocate(bytes); }
  void write(std::byte*, std::size_t, const std::function<void(std::byte*)>&) override {}
  const std::byte* read(const std::byte* data, std::size_t) override { return data; }

  double time(Contender& contender, const Batch& batch, std::vector<double>* eachCall) override {
    if (batch.calls != 100) return 1e9;  // a warm-up, which must not count
    if (eachCall == nullptr) turns.push_back(&contender);
    const double factor = slowdown(contender);
    for (int call = 1; eachCall != nullptr && call <= 100; ++call) {
      eachCall->push_back(factor * call);
    }
    return factor * 5050;
  }

  std::function<double(Contender&)> slowdown;
  std::vector<Contender*> turns;

 private:
  std::unique_ptr<Device> host_;
};

TEST(Figures, AreTheSlowestRanksInTheMedianRoundOfRotatingTurns) {
  onRanks(2, [](Communicator& world) {
    ScriptedDevice device(world);
    Intercepted first(device.wigwag(), honest);
    Intercepted second(device.wigwag(), honest);
    device.slowdown = [&](Contender& contender) {
      const bool isDisturbed = &contender == &second && device.turns.size() == 2;
      return (world.rank() + 1) * (isDisturbed ? 1000 : &contender == &second ? 3 : 1);
    };
    Settings settings = brief(100);
    settings.rounds = 3;
    settings.check = false;
    Workload workload(callOf(Collective::kBroadcast, true), 8, world.rank(), 2);
    const auto scores =
        Trial(world, device, workload, settings).run(std::vector<Contender*>{&first, &second});

    EXPECT_THAT(device.turns, ElementsAre(&first, &second, &second, &first, &first, &second));
    EXPECT_EQ(scores[0].time, 2 * 50.5);
    EXPECT_EQ(scores[0].p50, 2 * 50);
    EXPECT_EQ(scores[0].p99, 2 * 99);
    EXPECT_EQ(scores[1].time, 2 * 3 * 50.5);
    EXPECT_EQ(scores[1].p99, 2 * 1000 * 97);
  });
}

TEST(Figures, FollowTheConventionsOfNcclTests) {
  const auto at = [](Collective collective, std::size_t bytes) {
    const Workload workload(callOf(collective, true), bytes, 0, 4);
    return std::pair(workload.bytes(), workload.busFactor());
  };
  EXPECT_EQ(at(Collective::kAllreduce, 1003), std::pair(std::size_t{1000}, 1.5));
  EXPECT_EQ(at(Collective::kBroadcast, 1000), std::pair(std::size_t{1000}, 1.0));
  EXPECT_EQ(at(Collective::kAllgather, 1000), std::pair(std::size_t{992}, 0.75));
  EXPECT_EQ(at(Collective::kAlltoall, 8), std::pair(std::size_t{16}, 0.75));

  const auto taking = [](double seconds) { return Score{seconds, 0, 0, 1, 0}; };
  Sweep sweep;
  sweep.rows = {{2'000'000, 0, 1.5, {taking(1e-3), taking(8e-3)}},
                {0, 0, 1.5, {taking(2.0), taking(1.0)}}};
  EXPECT_DOUBLE_EQ(sweep.rows[0].algbw(sweep.rows[0].scores[0]), 2);
  EXPECT_DOUBLE_EQ(sweep.rows[0].busbw(sweep.rows[0].scores[0]), 3);
  EXPECT_DOUBLE_EQ(sweep.speedup(1), 2);
}

}  // namespace
}  // namespace wigwag::bench
