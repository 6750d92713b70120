#include <Python.h>

#include <stdexcept>

#include "host_copy.h"
#include "plan.h"
using namespace p2psync;
static PyObject* copy(PyObject*, PyObject* args) {
  int gather;
  PyObject *buffer, *list;
  u64 start;
  int threads;
  if (!PyArg_ParseTuple(args, "pOKO!i", &gather, &buffer, &start, &PyList_Type, &list, &threads))
    return nullptr;
  std::vector<u64> table(PyList_Size(list));
  for (size_t i = 0; i < table.size(); ++i) table[i] = PyLong_AsUnsignedLongLong(PyList_GetItem(list, i));
  Py_buffer view;
  if (PyErr_Occurred() || PyObject_GetBuffer(buffer, &view, gather ? PyBUF_WRITABLE : PyBUF_SIMPLE))
    return nullptr;
  const Direction direction = gather ? Direction::kGather : Direction::kScatter;
  try {
    Plan plan(direction, table, {static_cast<char*>(view.buf), start, static_cast<u64>(view.len)});
    Py_BEGIN_ALLOW_THREADS Workers workers(threads);
    copy_on_host(direction, plan.pieces(), workers);
    Py_END_ALLOW_THREADS
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  PyBuffer_Release(&view);
  if (PyErr_Occurred()) return nullptr;
  Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"copy", copy, METH_VARARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods};
PyMODINIT_FUNC PyInit__native() {
  PyObject* module = PyModule_Create(&definition);
  if (module) PyModule_AddIntConstant(module, "ALIGNMENT", kAlignment);
  return module;
}
