// The binding. p2psync/_native.pyi documents it.
#include <Python.h>

#include <algorithm>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "binding.h"
#include "codec/functions.h"
#include "copy.h"
#include "cuda/runtime.h"
#include "descriptor.h"
#include "fold/functions.h"
#include "kernel_source.h"  // written by setup.py
#include "pulse.h"
#include "records.h"

namespace p2psync {
namespace {

using cuda::Device;
using cuda::Runtime;
using python::checked;
using python::unwrap;
using python::without_gil;
using python::wrap;
using Block = cuda::PinnedBudget::Block;

PyObject* driver_error = nullptr;
PyTypeObject* pinned_type = nullptr;

// Exports a pinned block through the buffer protocol.
struct Pinned {
  PyObject base;
  Block* block;
};

int get_pinned_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Block& block = *reinterpret_cast<Pinned*>(self)->block;
  return PyBuffer_FillInfo(view, self, block.data(), static_cast<Py_ssize_t>(block.size()), 0, flags);
}

void free_pinned(PyObject* self) {
  Block* block = reinterpret_cast<Pinned*>(self)->block;
  without_gil([block] { delete block; });  // the driver waits for the device first
  PyObject_Free(self);
  Py_DECREF(pinned_type);
}

std::vector<u64> read_table(PyObject* list) {
  std::vector<u64> table(static_cast<size_t>(PyList_Size(list)));
  for (size_t i = 0; i < table.size(); ++i) {
    table[i] = PyLong_AsUnsignedLongLong(PyList_GetItem(list, static_cast<Py_ssize_t>(i)));
    checked(table[i] != ~u64{0} || !PyErr_Occurred());
  }
  return table;
}

cuda::Job read_job(PyObject* tuple, Direction direction, Window window) {
  PyObject *device, *table;
  u64 stream;
  int waits;
  checked(PyArg_ParseTuple(tuple, "OKpO!", &device, &stream, &waits, &PyList_Type, &table));
  cuda::Job job{unwrap<Device>(device), reinterpret_cast<CUstream_st*>(stream), waits != 0,
                Plan(direction, read_table(table), window)};
  const auto strided = [](const Piece& piece) { return piece.rank > 0; };
  if (!job.device.has_kernel() && std::any_of(job.plan.pieces().begin(), job.plan.pieces().end(), strided)) {
    throw std::invalid_argument("a strided tensor needs the kernel");
  }
  return job;
}

PyObject* copy_tensors(PyObject* arguments) {
  int gather, threads;
  u64 start;
  PyObject *object, *host_table, *job_list;
  checked(PyArg_ParseTuple(arguments, "pOKO!O!i", &gather, &object, &start, &PyList_Type, &host_table,
                           &PyList_Type, &job_list, &threads));
  const Direction direction = gather ? Direction::kGather : Direction::kScatter;
  const python::Buffer buffer(object, gather ? PyBUF_WRITABLE : PyBUF_SIMPLE);
  const Window window{buffer.data(), start, buffer.size()};
  const Plan host(direction, read_table(host_table), window);
  std::vector<cuda::Job> jobs;
  for (Py_ssize_t i = 0; i < PyList_Size(job_list); ++i) {
    jobs.push_back(read_job(PyList_GetItem(job_list, i), direction, window));
  }
  without_gil([&] { copy(direction, window, host, jobs, static_cast<size_t>(std::max(threads, 1))); });
  Py_RETURN_NONE;
}

PyObject* load_driver(PyObject* arguments) {
  const char* library;
  u64 pinned_limit;
  checked(PyArg_ParseTuple(arguments, "sK", &library, &pinned_limit));
  std::unique_ptr<Runtime> runtime;
  without_gil([&] { runtime = std::make_unique<Runtime>(library, pinned_limit); });
  return wrap(std::move(runtime));
}

PyObject* architecture(PyObject* arguments) {
  PyObject* runtime;
  int ordinal;
  checked(PyArg_ParseTuple(arguments, "Oi", &runtime, &ordinal));
  return PyLong_FromLong(unwrap<Runtime>(runtime).architecture(ordinal));
}

PyObject* open_device(PyObject* arguments) {
  PyObject *handle, *bytes;
  int ordinal;
  checked(PyArg_ParseTuple(arguments, "OiS", &handle, &ordinal, &bytes));
  Runtime& runtime = unwrap<Runtime>(handle);
  const std::string image(PyBytes_AsString(bytes), static_cast<size_t>(PyBytes_Size(bytes)));
  std::unique_ptr<Device> device;
  without_gil([&] { device = runtime.open(ordinal, image); });
  return wrap(std::move(device));
}

PyObject* is_capturing(PyObject* arguments) {
  PyObject* device;
  u64 stream;
  checked(PyArg_ParseTuple(arguments, "OK", &device, &stream));
  return PyBool_FromLong(unwrap<Device>(device).is_capturing(reinterpret_cast<CUstream_st*>(stream)));
}

PyObject* pin(PyObject* arguments) {
  PyObject *runtime, *device;
  u64 size;
  checked(PyArg_ParseTuple(arguments, "OOK", &runtime, &device, &size));
  cuda::PinnedBudget& budget = unwrap<Runtime>(runtime).budget();
  const cuda::Context& context = unwrap<Device>(device).context();
  std::unique_ptr<Block> block;
  without_gil([&] { block = budget.pin(context, size); });
  if (!block) Py_RETURN_NONE;
  Pinned* pinned = checked(PyObject_New(Pinned, pinned_type));
  pinned->block = block.release();
  return &pinned->base;
}

PyObject* pin_in_place(PyObject* arguments) {
  PyObject *runtime, *device, *memory;
  checked(PyArg_ParseTuple(arguments, "OOO", &runtime, &device, &memory));
  cuda::PinnedBudget& budget = unwrap<Runtime>(runtime).budget();
  const cuda::Context& context = unwrap<Device>(device).context();
  const python::Buffer buffer(memory, PyBUF_WRITABLE);
  std::unique_ptr<Block> block;
  without_gil([&] { block = budget.pin_in_place(context, buffer.data(), buffer.size()); });
  if (!block) Py_RETURN_NONE;
  return wrap(std::move(block));
}

PyObject* pinned_bytes(PyObject* arguments) {
  PyObject* runtime;
  checked(PyArg_ParseTuple(arguments, "O", &runtime));
  return PyLong_FromUnsignedLongLong(unwrap<Runtime>(runtime).budget().used());
}

template <PyObject* (*Function)(PyObject*)>
PyObject* translating_errors(PyObject*, PyObject* arguments) {
  try {
    return Function(arguments);
  } catch (const python::ErrorSet&) {
  } catch (const cuda::DriverError& error) {
    PyErr_SetString(driver_error, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef functions[] = {
    {"architecture", translating_errors<architecture>, METH_VARARGS, nullptr},
    {"copy", translating_errors<copy_tensors>, METH_VARARGS, nullptr},
    {"cast", translating_errors<fold::cast>, METH_VARARGS, nullptr},
    {"fold", translating_errors<fold::fold>, METH_VARARGS, nullptr},
    {"is_capturing", translating_errors<is_capturing>, METH_VARARGS, nullptr},
    {"load_driver", translating_errors<load_driver>, METH_VARARGS, nullptr},
    {"open_device", translating_errors<open_device>, METH_VARARGS, nullptr},
    {"pin", translating_errors<pin>, METH_VARARGS, nullptr},
    {"pin_in_place", translating_errors<pin_in_place>, METH_VARARGS, nullptr},
    {"pinned_bytes", translating_errors<pinned_bytes>, METH_VARARGS, nullptr},
    {"pulse", translating_errors<pulse>, METH_VARARGS, nullptr},
    {"open_records", translating_errors<records::open_records>, METH_VARARGS, nullptr},
    {"has_room", translating_errors<records::has_room>, METH_VARARGS, nullptr},
    {"receive", translating_errors<records::receive>, METH_VARARGS, nullptr},
    {"send_records", translating_errors<records::send_records>, METH_VARARGS, nullptr},
    {"decode_dense", translating_errors<codec::decode_dense>, METH_VARARGS, nullptr},
    {"decode_sparse", translating_errors<codec::decode_sparse>, METH_VARARGS, nullptr},
    {"encode_dense", translating_errors<codec::encode_dense>, METH_VARARGS, nullptr},
    {"encode_sparse", translating_errors<codec::encode_sparse>, METH_VARARGS, nullptr},
    {"is_vectorised", translating_errors<codec::is_vectorised>, METH_VARARGS, nullptr},
    {"join_planes", translating_errors<codec::join_planes>, METH_VARARGS, nullptr},
    {"split_planes", translating_errors<codec::split_planes>, METH_VARARGS, nullptr},
    {"survey", translating_errors<codec::survey>, METH_VARARGS, nullptr},
    {},
};

PyType_Slot pinned_slots[] = {
    {Py_bf_getbuffer, reinterpret_cast<void*>(get_pinned_buffer)},
    {Py_tp_dealloc, reinterpret_cast<void*>(free_pinned)},
    {},
};

PyType_Spec pinned_spec = {"p2psync._native.Pinned", sizeof(Pinned), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, pinned_slots};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

bool populate(PyObject* module) {
  driver_error = PyErr_NewException("p2psync._native.DriverError", PyExc_RuntimeError, nullptr);
  if (PyModule_AddObjectRef(module, "DriverError", driver_error) != 0) return false;
  PyObject* descriptor_type = PyType_FromSpec(&descriptor_spec);
  if (PyModule_AddObjectRef(module, "Descriptor", descriptor_type) != 0) return false;
  pinned_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&pinned_spec));
  return pinned_type && PyModule_AddIntConstant(module, "ALIGNMENT", kAlignment) == 0 &&
         PyModule_AddStringConstant(module, "PACK_CU", kPackCu) == 0 &&
         PyModule_AddStringConstant(module, "PIECE_H", kPieceH) == 0;
}

}  // namespace
}  // namespace p2psync

PyMODINIT_FUNC PyInit__native() {
  PyObject* module = PyModule_Create(&p2psync::definition);
  if (module && !p2psync::populate(module)) Py_CLEAR(module);
  return module;
}
