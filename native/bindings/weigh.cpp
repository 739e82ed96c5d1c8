// About how many bytes a plain element holds. It is quick enough to be asked about every row.
#include "common.h"

namespace stoker {
namespace {

constexpr Py_ssize_t kUnknown = -1, kSampled = 32;
constexpr int kDeepest = 16;

struct NumPy {
  nb::handle module = nb::module_::import_("numpy").release();
  PyTypeObject* array = type("ndarray");
  PyTypeObject* number = type("number");
  PyTypeObject* boolean = type("bool_");
  nb::handle nbytes = name("nbytes"), dtype = name("dtype"), hasobject = name("hasobject");

  PyTypeObject* type(const char* name) const {
    return reinterpret_cast<PyTypeObject*>(nb::getattr(module, name).release().ptr());
  }
  static nb::handle name(const char* text) { return PyUnicode_InternFromString(text); }
};

Py_ssize_t weigh(const NumPy& numpy, PyObject* value, int depth);

// Long sequences are sampled.
Py_ssize_t weigh_items(const NumPy& numpy, PyObject* sequence, int depth) {
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence), step = count / kSampled + 1;
  Py_ssize_t total = 0, seen = 0;
  for (Py_ssize_t i = 0; i < count; i += step, ++seen) {
    const Py_ssize_t size = weigh(numpy, PySequence_Fast_GET_ITEM(sequence, i), depth);
    if (size < 0) return kUnknown;
    total += size;
  }
  return 56 + 8 * count + (step > 1 ? total / seen * count : total);
}

Py_ssize_t weigh(const NumPy& numpy, PyObject* value, int depth) {
  const PyTypeObject* type = Py_TYPE(value);
  if (type == &PyLong_Type || type == &PyFloat_Type) return 32;
  if (type == numpy.array) {
    if (nb::getattr(nb::getattr(value, numpy.dtype), numpy.hasobject).is(Py_True)) return kUnknown;
    return 112 + nb::cast<Py_ssize_t>(nb::getattr(value, numpy.nbytes));
  }
  if (type == &PyBytes_Type) return 33 + PyBytes_GET_SIZE(value);
  if (type == &PyUnicode_Type) return 49 + PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value);
  if (value == Py_None || type == &PyBool_Type || type == numpy.boolean) return 0;
  if (depth == kDeepest) return 0;  // A list can hold itself.
  if (type == &PyList_Type || PyTuple_Check(value)) return weigh_items(numpy, value, depth + 1);
  if (type == &PyDict_Type) {
    Py_ssize_t total = 128, place = 0;
    for (PyObject* item; PyDict_Next(value, &place, nullptr, &item);) {
      const Py_ssize_t size = weigh(numpy, item, depth + 1);
      if (size < 0) return kUnknown;
      total += 32 + size;
    }
    return total;
  }
  return PyObject_TypeCheck(value, numpy.number) ? 32 : kUnknown;
}

}  // namespace

void bind_weigh(nb::module_& module) {
  module.def("weigh", [numpy = NumPy()](nb::handle value) { return weigh(numpy, value.ptr(), 0); }, nb::arg().none());
}

}  // namespace stoker
