// Checks every size, so that no argument can lead a kernel outside its buffers.
#include "codec/functions.h"

#include <optional>
#include <stdexcept>

#include "binding.h"
#include "codec/dense.h"
#include "codec/kernels.h"
#include "codec/sparse.h"
#include "codec/survey.h"

namespace p2psync::codec {
namespace {

using python::Buffer;
using python::checked;
using python::without_gil;

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

uint8_t* bytes(const Buffer& buffer) {
  return reinterpret_cast<uint8_t*>(buffer.data());
}

const Kernels& kernels(bool vectorised) {
  return vectorised ? best_kernels() : kPortable;
}

// A chunk seen as elements, with its base unless that is None.
class Chunk {
 public:
  Chunk(PyObject* chunk, int flags, PyObject* base, size_t width, uint8_t transform = 0)
      : buffer_(chunk, flags) {
    require(width == 1 || width == 2 || width == 4 || width == 8, "the width is not 1, 2, 4 or 8");
    require(buffer_.size() % width == 0, "the chunk is not a whole number of elements");
    require(buffer_.size() > 0 && buffer_.size() <= UINT32_MAX, "the chunk is empty or too long");
    shape_ = {buffer_.size() / width, width, Transform{transform}};
    require(shape_.transform <= Transform::kSubtract, "the transform is unknown");
    require(width > 1 || shape_.transform != Transform::kRotate, "single bytes cannot be rotated");
    require(base != Py_None || shape_.transform != Transform::kSubtract, "there is no base to subtract");
    if (base == Py_None) return;
    require(base_.emplace(base, PyBUF_SIMPLE).size() == buffer_.size(), "the base has another length");
  }

  Shape shape() const { return shape_; }
  uint8_t* data() const { return bytes(buffer_); }
  const uint8_t* base() const { return base_ ? bytes(*base_) : nullptr; }

 private:
  Buffer buffer_;
  std::optional<Buffer> base_;
  Shape shape_;
};

// The planes whose bits are set in `mask` lie in `packed`, and the others in `stored`.
template <class Pointers>
Pointers locate_planes(Shape shape, unsigned mask, const Buffer& packed, const Buffer& stored) {
  require(mask >> shape.width == 0, "a packed plane does not exist");
  const auto packed_planes = static_cast<size_t>(__builtin_popcount(mask));
  require(packed.size() == packed_planes * shape.count, "the packed planes have the wrong length");
  require(stored.size() == (shape.width - packed_planes) * shape.count,
          "the stored planes have the wrong length");
  Pointers planes{};
  uint8_t* next[] = {bytes(stored), bytes(packed)};
  for (size_t p = 0; p < shape.width; ++p) {
    planes[p] = next[mask >> p & 1];
    next[mask >> p & 1] += shape.count;
  }
  return planes;
}

void require_sparse(const Chunk& chunk, bool by_exponent) {
  require(!by_exponent || chunk.shape().width > 1, "single bytes have no exponent");
  require(chunk.base(), "a sparse delta needs a base");
  require(chunk.shape().width <= kMaxSparseWidth, "the width is too great for a sparse delta");
}

void require_dense(const Chunk& chunk) {
  require(chunk.base(), "a dense delta needs a base");
  require(chunk.shape().width == 2 || chunk.shape().width == 4, "the width of a dense delta is not 2 or 4");
}

}  // namespace

PyObject* is_vectorised(PyObject*) {
  return PyBool_FromLong(&best_kernels() != &kPortable);
}

PyObject* survey(PyObject* arguments) {
  PyObject *source, *base;
  unsigned char width, transform;
  int vectorised;
  checked(PyArg_ParseTuple(arguments, "OObbp", &source, &base, &width, &transform, &vectorised));
  const Chunk chunk(source, PyBUF_SIMPLE, base, width, transform);
  const auto [nonzero, e] = take_survey(kernels(vectorised), chunk.shape(), chunk.data(), chunk.base());
  return Py_BuildValue("d(dddddddd)", nonzero, e[0], e[1], e[2], e[3], e[4], e[5], e[6], e[7]);
}

PyObject* split_planes(PyObject* arguments) {
  PyObject *source, *base, *packed_object, *stored_object;
  unsigned char width, transform, mask;
  int vectorised;
  checked(PyArg_ParseTuple(arguments, "OObbbOOp", &source, &base, &width, &transform, &mask, &packed_object,
                           &stored_object, &vectorised));
  const Chunk chunk(source, PyBUF_SIMPLE, base, width, transform);
  const Buffer packed(packed_object, PyBUF_WRITABLE), stored(stored_object, PyBUF_WRITABLE);
  const auto planes = locate_planes<Planes>(chunk.shape(), mask, packed, stored);
  without_gil([&] { kernels(vectorised).split(chunk.shape(), chunk.data(), chunk.base(), planes); });
  Py_RETURN_NONE;
}

PyObject* join_planes(PyObject* arguments) {
  PyObject *target, *base, *packed_object, *stored_object;
  unsigned char width, transform, mask;
  int vectorised;
  checked(PyArg_ParseTuple(arguments, "OObbbOOp", &target, &base, &width, &transform, &mask, &packed_object,
                           &stored_object, &vectorised));
  const Chunk chunk(target, PyBUF_WRITABLE, base, width, transform);
  const Buffer packed(packed_object, PyBUF_SIMPLE), stored(stored_object, PyBUF_SIMPLE);
  const auto planes = locate_planes<ConstPlanes>(chunk.shape(), mask, packed, stored);
  without_gil([&] { kernels(vectorised).join(chunk.shape(), planes, chunk.base(), chunk.data()); });
  Py_RETURN_NONE;
}

PyObject* encode_sparse(PyObject* arguments) {
  PyObject *source, *base, *changes_object;
  unsigned char width;
  int by_exponent, vectorised;
  checked(PyArg_ParseTuple(arguments, "OObpOp", &source, &base, &width, &by_exponent, &changes_object,
                           &vectorised));
  const Chunk chunk(source, PyBUF_SIMPLE, base, width);
  require_sparse(chunk, by_exponent);
  const Buffer changes(changes_object, PyBUF_WRITABLE);
  std::optional<Written> written;
  without_gil([&] {
    written = write_changes(kernels(vectorised), chunk.shape(), by_exponent, chunk.data(), chunk.base(),
                            bytes(changes), changes.size());
  });
  if (!written) Py_RETURN_NONE;
  return Py_BuildValue("nO", static_cast<Py_ssize_t>(written->size),
                       written->by_exponent ? Py_True : Py_False);
}

PyObject* decode_sparse(PyObject* arguments) {
  PyObject *target, *base, *changes_object;
  unsigned char width;
  int by_exponent, vectorised;
  checked(PyArg_ParseTuple(arguments, "OObpOp", &target, &base, &width, &by_exponent, &changes_object,
                           &vectorised));
  const Chunk chunk(target, PyBUF_WRITABLE, base, width);
  require_sparse(chunk, by_exponent);
  const Buffer changes(changes_object, PyBUF_SIMPLE);
  without_gil([&] {
    apply_changes(kernels(vectorised), chunk.shape(), by_exponent, bytes(changes), changes.size(),
                  chunk.base(), chunk.data());
  });
  Py_RETURN_NONE;
}

PyObject* encode_dense(PyObject* arguments) {
  PyObject *source, *base, *out_object;
  unsigned char width;
  checked(PyArg_ParseTuple(arguments, "OObO", &source, &base, &width, &out_object));
  const Chunk chunk(source, PyBUF_SIMPLE, base, width);
  require_dense(chunk);
  const Buffer out(out_object, PyBUF_WRITABLE);
  std::optional<size_t> size;
  without_gil([&] { size = write_dense(chunk.shape(), chunk.data(), chunk.base(), bytes(out), out.size()); });
  if (!size) Py_RETURN_NONE;
  return PyLong_FromSize_t(*size);
}

PyObject* decode_dense(PyObject* arguments) {
  PyObject *target, *base, *differences_object;
  unsigned char width;
  checked(PyArg_ParseTuple(arguments, "OObO", &target, &base, &width, &differences_object));
  const Chunk chunk(target, PyBUF_WRITABLE, base, width);
  require_dense(chunk);
  const Buffer differences(differences_object, PyBUF_SIMPLE);
  without_gil([&] {
    apply_dense(chunk.shape(), bytes(differences), differences.size(), chunk.base(), chunk.data());
  });
  Py_RETURN_NONE;
}

}  // namespace p2psync::codec
