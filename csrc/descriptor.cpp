#include "descriptor.h"

#include <unistd.h>

#include <cerrno>
#include <utility>

#include "binding.h"

namespace p2psync {
namespace {

struct Descriptor {
  PyObject base;
  int fd;
};

int& number(PyObject* self) {
  return reinterpret_cast<Descriptor*>(self)->fd;
}

// Returns the error's number, or 0. On a network file system it waits for the server.
int release(PyObject* self) {
  int error = 0;
  if (const int fd = std::exchange(number(self), -1); fd >= 0) {
    python::without_gil([&] { error = ::close(fd) == 0 || errno == EINTR ? 0 : errno; });
  }
  return error;
}

PyObject* make(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  PyObject* opener = PyTuple_GetItem(arguments, 0);
  PyObject* self = opener ? PyType_GenericAlloc(type, 0) : nullptr;
  if (!self) return nullptr;
  number(self) = -1;
  PyObject* rest = PyTuple_GetSlice(arguments, 1, PyTuple_Size(arguments));
  PyObject* opened = rest ? PyObject_Call(opener, rest, keywords) : nullptr;
  if (!opened || !PyArg_Parse(opened, "i", &number(self))) Py_CLEAR(self);
  Py_XDECREF(opened);
  Py_XDECREF(rest);
  return self;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  release(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyObject* close(PyObject* self, PyObject*) {
  errno = release(self);
  return errno ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

PyObject* enter(PyObject* self, PyObject*) {
  return PyLong_FromLong(number(self));
}

PyMethodDef methods[] = {
    {"close", close, METH_NOARGS, nullptr},
    {"__enter__", enter, METH_NOARGS, nullptr},
    {"__exit__", close, METH_VARARGS, nullptr},
    {},
};

PyGetSetDef attributes[] = {
    {"fd", [](PyObject* self, void*) { return enter(self, nullptr); }, nullptr, nullptr, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(make)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {},
};

}  // namespace

PyType_Spec descriptor_spec = {"p2psync._native.Descriptor", sizeof(Descriptor), 0, Py_TPFLAGS_DEFAULT,
                               slots};

}  // namespace p2psync
