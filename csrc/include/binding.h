// Turns a plain C++ function of pointers and sizes into a function of a limited-API Python module.
//
// Python passes an int for a pointer, an integer or an enum, and bytes for a structure. The function returns
// null or a message, which becomes a RuntimeError. It runs without the GIL.
#pragma once

#include <Python.h>

#include <new>
#include <tuple>
#include <type_traits>
#include <utility>

#include "abi.h"
#include "format.h"

namespace dynquant {

template <typename T>
bool parse(PyObject* object, T& value) {
  if constexpr (std::is_class_v<T>) {
    char* bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(object, &bytes, &size) < 0) return false;
    if (size != sizeof value) return PyErr_Format(PyExc_ValueError, "a structure of %zd bytes", size), false;
    memcpy(&value, bytes, sizeof value);
    return true;
  } else if constexpr (std::is_pointer_v<T>) {
    value = static_cast<T>(PyLong_AsVoidPtr(object));
    return value != nullptr || !PyErr_Occurred();
  } else {
    const long long number = PyLong_AsLongLong(object);
    value = static_cast<T>(number);
    return number != -1 || !PyErr_Occurred();
  }
}

template <typename... Args, size_t... kIndex>
PyObject* invoke(const char* (*function)(Args...), PyObject* const* objects, std::index_sequence<kIndex...>) {
  std::tuple<std::decay_t<Args>...> values;
  if (!(parse(objects[kIndex], std::get<kIndex>(values)) && ...)) return nullptr;
  const char* error = nullptr;
  bool out_of_memory = false;
  PyThreadState* state = PyEval_SaveThread();
  try {
    error = std::apply(function, values);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  PyEval_RestoreThread(state);
  if (out_of_memory) return PyErr_NoMemory();
  if (error) return PyErr_Format(PyExc_RuntimeError, "dynquant_hf kernel: %s", error);
  // Not Py_RETURN_NONE: from Python 3.12 its headers omit the reference count that older versions need.
  return Py_NewRef(Py_None);
}

template <typename... Args>
constexpr Py_ssize_t arity(const char* (*)(Args...)) {
  return sizeof...(Args);
}

template <auto kFunction>
PyObject* call(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  constexpr Py_ssize_t kArity = arity(kFunction);
  if (count != kArity) return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", kArity, count);
  return invoke(kFunction, objects, std::make_index_sequence<kArity>{});
}

template <auto kFunction>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call<kFunction>)), METH_FASTCALL,
          nullptr};
}

// Creates the module with its `ABI` number and its `BUILD` stamp, a JSON object written by CMake.
inline PyObject* create_module(PyModuleDef* definition, const char* build_stamp) {
  PyObject* module = PyModule_Create(definition);
  if (module && (PyModule_AddIntConstant(module, "ABI", DYNQUANT_ABI) < 0 ||
                 PyModule_AddStringConstant(module, "BUILD", build_stamp) < 0)) {
    Py_CLEAR(module);
  }
  return module;
}

}  // namespace dynquant
