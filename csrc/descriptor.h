// A file descriptor that has an owner from the moment it exists. p2psync/_native.pyi documents it.
#pragma once

#include <Python.h>

namespace p2psync {

extern PyType_Spec descriptor_spec;

}  // namespace p2psync
