// Checks every size, so that no argument can lead the fold outside its buffers.
#include "fold/functions.h"

#include <cmath>
#include <deque>
#include <stdexcept>

#include "binding.h"
#include "fold/cast.h"
#include "fold/fold.h"

namespace p2psync::fold {
namespace {

using python::Buffer;
using python::checked;

// Less than this is done in microseconds, while getting the GIL back from a busy thread takes milliseconds.
constexpr size_t kWorthReleasing = 64 << 10;

constexpr std::pair<std::string_view, Op> kOps[] = {
    {"SUM", Op::kSum},  {"PRODUCT", Op::kProduct}, {"MIN", Op::kMin},  {"MAX", Op::kMax},
    {"BAND", Op::kAnd}, {"BOR", Op::kOr},          {"BXOR", Op::kXor}, {"MEAN", Op::kMean},
};

Op op_named(std::string_view wanted) {
  for (const auto& [name, op] : kOps) {
    if (name == wanted) return op;
  }
  throw std::invalid_argument("the operation is unknown");
}

}  // namespace

PyObject* fold(PyObject* arguments) {
  const char *op, *dtype;
  PyObject *shares, *target, *weights = nullptr;
  double divisor = 1;
  int vectorised = 1;
  checked(PyArg_ParseTuple(arguments, "ssO!O|dO!p", &op, &dtype, &PyList_Type, &shares, &target, &divisor,
                           &PyList_Type, &weights, &vectorised));
  const Buffer out(target, PyBUF_WRITABLE);
  Task task{op_named(op), {}, {}, divisor, out.data(), out.size()};
  if (!(divisor > 0 && divisor <= INT32_MAX)) throw std::invalid_argument("the divisor is out of range");
  if (task.op == Op::kMean && !weights) throw std::invalid_argument("a mean needs weights");
  std::deque<Buffer> held;
  for (Py_ssize_t i = 0; i == 0 || i < PyList_Size(shares); ++i) {
    const Buffer& share = held.emplace_back(checked(PyList_GetItem(shares, i)), PyBUF_SIMPLE);
    if (share.size() != out.size()) throw std::invalid_argument("a share has another length");
    const double weight = task.op == Op::kMean ? PyFloat_AsDouble(checked(PyList_GetItem(weights, i))) : 1;
    checked(!PyErr_Occurred());
    if (weight == 0 || !std::isfinite(weight)) throw std::invalid_argument("a weight is zero or not finite");
    task.shares.push_back(share.data());
    task.weights.push_back(weight);
  }
  const auto work = [&] { run(std::move(task), dtype, vectorised); };
  out.size() * held.size() < kWorthReleasing ? work() : python::without_gil(work);
  Py_RETURN_NONE;
}

PyObject* cast(PyObject* arguments) {
  const char *from, *to;
  PyObject *source_object, *target;
  checked(PyArg_ParseTuple(arguments, "sOsO", &from, &source_object, &to, &target));
  const Buffer source(source_object, PyBUF_SIMPLE), out(target, PyBUF_WRITABLE);
  const auto work = [&] { cast(from, source.data(), source.size(), to, out.data(), out.size()); };
  out.size() < kWorthReleasing ? work() : python::without_gil(work);
  Py_RETURN_NONE;
}

}  // namespace p2psync::fold
