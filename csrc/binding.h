// Helpers for binding C++ on CPython's stable ABI. They know nothing of staging.
#pragma once

#include <Python.h>

#include <exception>
#include <memory>
#include <typeinfo>

namespace p2psync::python {

// Thrown when a Python exception has already been set.
struct ErrorSet {};

template <class T>
T checked(T result) {
  if (!result) throw ErrorSet();
  return result;
}

// Not a scope guard: at interpreter exit, taking the GIL ends a daemon thread by unwinding its stack, and
// that aborts the process if it starts inside a destructor.
template <class Work>
void without_gil(Work&& work) {
  std::exception_ptr error;
  PyThreadState* thread = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (error) std::rethrow_exception(error);
}

class Buffer {
 public:
  Buffer(PyObject* object, int flags) { checked(PyObject_GetBuffer(object, &view_, flags) == 0); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  char* data() const { return static_cast<char*>(view_.buf); }
  size_t size() const { return static_cast<size_t>(view_.len); }

 private:
  Py_buffer view_;
};

template <class T>
T& unwrap(PyObject* capsule) {
  return *static_cast<T*>(checked(PyCapsule_GetPointer(capsule, typeid(T).name())));
}

// Hands an object to Python as an opaque handle. Its destructor may block, so it runs without the GIL.
template <class T>
PyObject* wrap(std::unique_ptr<T> object) {
  PyObject* capsule = checked(PyCapsule_New(object.get(), typeid(T).name(), [](PyObject* self) {
    T* owned = &unwrap<T>(self);
    without_gil([owned] { delete owned; });
  }));
  object.release();
  return capsule;
}

}  // namespace p2psync::python
