// The calls of a lane that Python cannot make without waiting for the GIL once more.
// p2psync/_native.pyi documents them.
#pragma once

#include <Python.h>

namespace p2psync::records {

PyObject* send_records(PyObject* arguments);
PyObject* open_records(PyObject* arguments);
PyObject* has_room(PyObject* arguments);
PyObject* receive(PyObject* arguments);

}  // namespace p2psync::records
