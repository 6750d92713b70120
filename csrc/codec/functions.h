// The codec's part of the binding. p2psync/_native.pyi documents it.
#pragma once

#include <Python.h>

namespace p2psync::codec {

PyObject* is_vectorised(PyObject* arguments);
PyObject* survey(PyObject* arguments);
PyObject* split_planes(PyObject* arguments);
PyObject* join_planes(PyObject* arguments);
PyObject* encode_sparse(PyObject* arguments);
PyObject* decode_sparse(PyObject* arguments);
PyObject* encode_dense(PyObject* arguments);
PyObject* decode_dense(PyObject* arguments);

}  // namespace p2psync::codec
