// A sign of life that needs no GIL. p2psync/_native.pyi documents it.
#pragma once

#include <Python.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <stdexcept>

#include "binding.h"

namespace p2psync {

inline PyObject* pulse(PyObject* arguments) {
  int socket, interval_ms;
  PyObject* object;
  python::checked(PyArg_ParseTuple(arguments, "iOi", &socket, &object, &interval_ms));
  const python::Buffer flag(object, PyBUF_WRITABLE);
  if (flag.size() != 1) throw std::invalid_argument("the flag must be one byte");
  python::without_gil([&] {
    pollfd end{socket, 0, 0};  // only errors and hang-ups are reported
    while (poll(&end, 1, interval_ms) <= 0) {
      const char byte = __atomic_exchange_n(flag.data(), 1, __ATOMIC_RELAXED);
      if (send(socket, &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 && errno != EAGAIN) return;
    }
  });
  Py_RETURN_NONE;
}

}  // namespace p2psync
