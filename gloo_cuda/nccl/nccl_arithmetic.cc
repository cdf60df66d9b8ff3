#include "gloo_cuda/nccl/nccl_arithmetic.h"

#include <wigwag/types.h>

#include <cstring>
#include <utility>

namespace wigwag::detail::gpu::nccl {
namespace {

// NCCL rounds its 8-bit floats at each hop too, which leaves nothing of a sum.
std::optional<Type> typeOf(DataType type) {
  constexpr std::pair<DataType, Type> kTypes[] = {
      {DataType::kBool, Type::kUInt8},        {DataType::kInt8, Type::kInt8},
      {DataType::kUInt8, Type::kUInt8},       {DataType::kInt32, Type::kInt32},
      {DataType::kUInt32, Type::kUInt32},     {DataType::kInt64, Type::kInt64},
      {DataType::kUInt64, Type::kUInt64},     {DataType::kFloat16, Type::kFloat16},
      {DataType::kBFloat16, Type::kBFloat16}, {DataType::kFloat32, Type::kFloat32},
      {DataType::kFloat64, Type::kFloat64},   {DataType::kComplex64, Type::kFloat32},
      {DataType::kComplex128, Type::kFloat64}};
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  return {};
}

std::optional<Operation> operationOf(const KernelPlan& plan, int ranks) {
  const DataType type = plan.signature.type;
  const bool isBool = type == DataType::kBool;
  const auto onlyIf = [](bool isRight, Operation operation) {
    return isRight ? std::optional(operation) : std::nullopt;
  };
  switch (plan.signature.op) {
    case ReduceOp::kSum:
    case ReduceOp::kPremultipliedSum:
      return isBool ? Operation::kMax : Operation::kSum;
    case ReduceOp::kProduct:
      return onlyIf(!isComplex(type), isBool ? Operation::kMin : Operation::kProduct);
    case ReduceOp::kMin:  // NCCL's ignore NaN
      return onlyIf(!isFloating(type), Operation::kMin);
    case ReduceOp::kMax:
      return onlyIf(!isFloating(type), Operation::kMax);
    case ReduceOp::kAverage:  // NCCL divides first, in the type, and by the ranks and not their
                              // replicas
      return onlyIf(isFloating(type) && type != DataType::kFloat16 && plan.contributions == ranks,
                    Operation::kAverage);
    case ReduceOp::kBitAnd:
      return onlyIf(isBool, Operation::kMin);
    case ReduceOp::kBitOr:
      return onlyIf(isBool, Operation::kMax);
    case ReduceOp::kBitXor:
    case ReduceOp::kCustom:
      break;
  }
  return {};
}

// Wigwag multiplies in `Wide`.
template <class T, class Wide>
void setFactor(Arithmetic& arithmetic, double factor) {
  const auto wide = static_cast<Wide>(factor);
  arithmetic.needsScaling = static_cast<Wide>(T(wide)) != wide;
  const T value(arithmetic.needsScaling ? 1 : wide);
  std::memcpy(arithmetic.factor.emplace().data(), &value, sizeof value);
}

}  // namespace

std::optional<Arithmetic> arithmeticOf(const KernelPlan& plan, int ranks, bool isReproducible) {
  const DataType ours = plan.signature.type;
  const std::optional<Type> type = typeOf(ours);
  const std::optional<Operation> operation = operationOf(plan, ranks);
  // For a single rank, NCCL 2.28 leaves the last elements unscaled.
  if (ranks == 1 && (plan.premultiplies() || operation == Operation::kAverage)) return {};
  if (!type || !operation || (isReproducible && isFloating(ours))) return {};
  Arithmetic arithmetic{*type, sizeOf(ours) / (isComplex(ours) ? 2 : 1), *operation};
  if (!plan.premultiplies()) return arithmetic;
  if (type == Type::kFloat16) setFactor<Float16, float>(arithmetic, plan.factor);
  if (type == Type::kBFloat16) setFactor<BFloat16, float>(arithmetic, plan.factor);
  if (type == Type::kFloat32) setFactor<float, float>(arithmetic, plan.factor);
  if (type == Type::kFloat64) setFactor<double, double>(arithmetic, plan.factor);
  return arithmetic.factor ? std::optional(arithmetic) : std::nullopt;
}

}  // namespace wigwag::detail::gpu::nccl
