// The fold's part of the binding. p2psync/_native.pyi documents it.
#pragma once

#include <Python.h>

namespace p2psync::fold {

PyObject* fold(PyObject* arguments);
PyObject* cast(PyObject* arguments);

}  // namespace p2psync::fold
