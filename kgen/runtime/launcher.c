/* Launches compiled kernels through the CUDA driver. launcher.py is its only user.
 *
 *   Kernel    a loaded function, and the types of its parameters
 *   Launch    a Kernel with a grid and packed parameters, of which some are the addresses of "slots"
 *   run_plan  allocates outputs and workspaces as further slots, and then makes its Launches
 *   describe  gives a tensor's part of a signature
 *   kinds     gives what a binary depends on, of all a kernel's arguments
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlfcn.h>
#include <stdint.h>

#include "cuda.h"

enum { MOST_BYTES = 4096, MOST_PARAMETERS = 512, MOST_SLOTS = 256, MAP_BYTES = 128, ALIGNMENT = 16 };

static struct {
  CUresult (*launch)(const CUlaunchConfig *, CUfunction, void **, void **);
  CUresult (*replace_address)(void *, void *);
  CUresult (*set_attribute)(CUfunction, CUfunction_attribute, int);
  CUresult (*largest_cluster)(int *, CUfunction, const CUlaunchConfig *);
  CUresult (*pointer_attribute)(void *, CUpointer_attribute, CUdeviceptr);
  CUresult (*get_context)(CUcontext *);
  CUresult (*set_context)(CUcontext);
  CUresult (*primary_context)(CUcontext *, CUdevice);
  CUresult (*error_string)(CUresult, const char **);
} cuda;

static PyObject *DATA_PTR;

static int failed(CUresult result) {
  const char *message = "unknown error";
  if (result == CUDA_SUCCESS) return 0;
  cuda.error_string(result, &message);
  PyErr_Format(PyExc_RuntimeError, "Triton Error [CUDA]: %s", message);
  return 1;
}

static int address_of(PyObject *tensor, uint64_t *address) {
  PyObject *number = PyObject_CallMethodNoArgs(tensor, DATA_PTR);
  if (!number) return -1;
  *address = PyLong_AsUnsignedLongLong(number);
  Py_DECREF(number);
  return PyErr_Occurred() ? -1 : 0;
}

/* Kernel */

typedef struct {
  PyObject_HEAD
  CUfunction function;
  unsigned threads, shared_bytes;
  int device, pdl, padding, in_clusters;
  PyObject *types;  /* see pack() */
  PyObject *stream; /* gives the current stream */
} Kernel;

static PyObject *kernel_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  unsigned long long function;
  Kernel *self = (Kernel *)type->tp_alloc(type, 0);
  PyObject *types, *stream;
  if (!self) return NULL;
  if (!PyArg_ParseTuple(args, "KiIIpO!iO", &function, &self->device, &self->threads, &self->shared_bytes, &self->pdl,
                        &PyTuple_Type, &types, &self->padding, &stream)) {
    Py_DECREF(self);
    return NULL;
  }
  self->function = (CUfunction)function;
  self->types = Py_NewRef(types);
  self->stream = Py_NewRef(stream);
  return (PyObject *)self;
}

static void kernel_free(Kernel *self) {
  Py_XDECREF(self->types);
  Py_XDECREF(self->stream);
  Py_TYPE(self)->tp_free(self);
}

/* Packing */

typedef struct {
  uint16_t offset;
  int16_t slot; /* whose address goes here, or -1 */
  uint8_t is_map;
} Parameter;

typedef struct {
  int count, size;
  Parameter parameters[MOST_PARAMETERS];
  _Alignas(MAP_BYTES) char bytes[MOST_BYTES];
} Packed;

static int append(Packed *packed, const void *value, int size, int slot) {
  int offset = (packed->size + size - 1) / size * size;
  if (offset + size > MOST_BYTES || packed->count == MOST_PARAMETERS) {
    PyErr_SetString(PyExc_ValueError, "the kernel has too many parameters");
    return -1;
  }
  memcpy(packed->bytes + offset, value, size);
  packed->parameters[packed->count++] = (Parameter){offset, slot, size == MAP_BYTES};
  packed->size = offset + size;
  return 0;
}

/* -1 for a value that is no slot, and -2 on an error. */
static int slot_of(PyObject *value, PyObject *slots) {
  if (slots == Py_None || value == Py_None || PyLong_Check(value)) return -1;
  PyObject *found = PyObject_GetItem(slots, value);
  long slot = found ? PyLong_AsLong(found) : -1;
  Py_XDECREF(found);
  if (slot >= MOST_SLOTS) PyErr_SetString(PyExc_ValueError, "the operator has too many arguments and workspaces");
  return PyErr_Occurred() ? -2 : slot;
}

static int pack_pointer(Packed *packed, PyObject *value, PyObject *slots) {
  uint64_t address = 0;
  int slot = slot_of(value, slots);
  if (slot == -2) return -1;
  if (PyLong_Check(value)) {
    address = PyLong_AsUnsignedLongLong(value);
    if (PyErr_Occurred()) return -1;
  } else if (slot < 0 && value != Py_None) {
    if (address_of(value, &address)) return -1;
    CUresult result = address ? cuda.pointer_attribute(&address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address) : 0;
    if (result == CUDA_ERROR_INVALID_VALUE) {
      PyErr_SetString(PyExc_ValueError, "Pointer argument cannot be accessed from Triton (cpu tensor?)");
      return -1;
    }
    if (failed(result)) return -1;
  }
  return append(packed, &address, sizeof address, slot);
}

static int pack_number(Packed *packed, Py_UCS4 code, PyObject *value) {
  union { uint64_t integer; float narrow; double wide; } number;
  if (code == 'f') number.narrow = PyFloat_AsDouble(value);
  else if (code == 'd') number.wide = PyFloat_AsDouble(value);
  else number.integer = PyLong_AsUnsignedLongLongMask(value); /* little-endian, so its first bytes will do */
  return PyErr_Occurred() ? -1 : append(packed, &number, code == 'f' ? 4 : code == 'd' ? 8 : code - '0', -1);
}

/* `encode(descriptor)` gives its base, and Triton's tensor map followed by the sizes and then the strides. */
static int pack_descriptor(Packed *packed, PyObject *encode, PyObject *descriptor, PyObject *slots) {
  PyObject *pair = PyObject_CallOneArg(encode, descriptor), *base, *fields;
  if (!pair) return -1;
  int slot = -2, status = -1;
  if (PyArg_ParseTuple(pair, "OO!", &base, &PyList_Type, &fields)) slot = slot_of(base, slots);
  if (slot != -2) {
    PyObject *map = PyList_GET_ITEM(fields, 0); /* the map is the object's only field */
    status = append(packed, (char *)map + Py_TYPE(map)->tp_basicsize - MAP_BYTES, MAP_BYTES, slot);
    for (Py_ssize_t i = 1, count = PyList_GET_SIZE(fields); i < count && !status; i++)
      status = pack_number(packed, i <= count / 2 ? '4' : '8', PyList_GET_ITEM(fields, i));
  }
  Py_DECREF(pair);
  return status;
}

/* A type is None for a constexpr, "*" for a pointer, "f" or "d" for a float, an integer's bytes such as "4", a function
 * for a descriptor, or a tuple of types. */
static int pack(Packed *packed, PyObject *type, PyObject *value, PyObject *slots) {
  if (type == Py_None) return 0;
  if (PyUnicode_Check(type)) {
    Py_UCS4 code = PyUnicode_READ_CHAR(type, 0);
    return code == '*' ? pack_pointer(packed, value, slots) : pack_number(packed, code, value);
  }
  if (!PyTuple_Check(type)) return pack_descriptor(packed, type, value, slots);
  if (!(PyTuple_Check(value) || PyList_Check(value)) || PySequence_Fast_GET_SIZE(value) != PyTuple_GET_SIZE(type)) {
    PyErr_Format(PyExc_TypeError, "the kernel was not compiled for %R", value);
    return -1;
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(type); i++)
    if (pack(packed, PyTuple_GET_ITEM(type, i), PySequence_Fast_GET_ITEM(value, i), slots)) return -1;
  return 0;
}

/* Launch */

typedef struct {
  PyObject_VAR_HEAD
  Kernel *kernel;
  unsigned grid[3];
  int count, size;
  Parameter parameters[]; /* and after them, their bytes */
} Launch;

static PyTypeObject LaunchType;

/* A thread that has made no CUDA call yet has no context. */
static int ensure_context(Kernel *kernel) {
  CUcontext context;
  if (failed(cuda.get_context(&context))) return 1;
  return !context && (failed(cuda.primary_context(&context, kernel->device)) || failed(cuda.set_context(context)));
}

/* use_clusters(): grids become (clusters, blocks in each). Returns the most blocks that this GPU allows in one. */
static PyObject *kernel_use_clusters(Kernel *self, PyObject *unused) {
  CUlaunchConfig config = {16, 1, 1, self->threads, 1, 1, self->shared_bytes};
  int largest;
  if (ensure_context(self) ||
      failed(cuda.set_attribute(self->function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)) ||
      failed(cuda.largest_cluster(&largest, self->function, &config)))
    return NULL;
  self->in_clusters = 1;
  return PyLong_FromLong(largest);
}

/* bind(grid, values, slots): `slots` maps the values that stand for tensors to their numbers, or is None. */
static PyObject *kernel_bind(Kernel *self, PyObject *args) {
  Packed packed;
  int grid[3];
  uint64_t null = 0;
  PyObject *values, *slots;
  packed.count = packed.size = 0;
  if (!PyArg_ParseTuple(args, "(iii)OO", grid, grid + 1, grid + 2, &values, &slots) || ensure_context(self) ||
      pack(&packed, self->types, values, slots))
    return NULL;
  for (int i = 0; i < self->padding; i++)
    if (append(&packed, &null, sizeof null, -1)) return NULL;
  Launch *launch = PyObject_NewVar(Launch, &LaunchType, packed.count * sizeof(Parameter) + packed.size);
  if (!launch) return NULL;
  launch->kernel = (Kernel *)Py_NewRef(self);
  for (int i = 0; i < 3; i++) launch->grid[i] = grid[i] > 0 ? grid[i] : 0;
  launch->count = packed.count;
  launch->size = packed.size;
  memcpy(launch->parameters, packed.parameters, packed.count * sizeof(Parameter));
  memcpy(launch->parameters + packed.count, packed.bytes, packed.size);
  return (PyObject *)launch;
}

static void launch_free(Launch *self) {
  Py_DECREF(self->kernel);
  Py_TYPE(self)->tp_free(self);
}

/* What the launches of one call share. */
typedef struct {
  PyObject *const *slots;
  Py_ssize_t count;
  int has_stream;
  CUstream stream;
  uint8_t is_known[MOST_SLOTS];
  uint64_t addresses[MOST_SLOTS];
} Frame;

static void open_frame(Frame *frame, PyObject *const *slots, Py_ssize_t count) {
  frame->slots = slots;
  frame->count = count;
  frame->has_stream = 0;
  memset(frame->is_known, 0, sizeof frame->is_known);
}

static int run(Launch *launch, Frame *frame) {
  Kernel *kernel = launch->kernel;
  if (!launch->grid[0] || !launch->grid[1] || !launch->grid[2]) return 0;
  if (!frame->has_stream) {
    PyObject *stream = PyObject_CallNoArgs(kernel->stream);
    if (!stream) return -1;
    frame->stream = PyLong_AsVoidPtr(stream);
    Py_DECREF(stream);
    if (PyErr_Occurred() || ensure_context(kernel)) return -1;
    frame->has_stream = 1;
  }

  /* On a copy, since threads share the Launch. */
  _Alignas(MAP_BYTES) char bytes[MOST_BYTES];
  void *pointers[MOST_PARAMETERS];
  memcpy(bytes, launch->parameters + launch->count, launch->size);
  for (int i = 0; i < launch->count; i++) {
    Parameter parameter = launch->parameters[i];
    pointers[i] = bytes + parameter.offset;
    if (parameter.slot < 0) continue;
    if (parameter.slot >= frame->count) {
      PyErr_SetString(PyExc_IndexError, "the launch was given too few slots");
      return -1;
    }
    uint64_t *address = frame->addresses + parameter.slot;
    if (!frame->is_known[parameter.slot] && address_of(frame->slots[parameter.slot], address)) return -1;
    frame->is_known[parameter.slot] = 1;
    if (!parameter.is_map) memcpy(pointers[i], address, sizeof *address);
    else if (failed(cuda.replace_address(pointers[i], (void *)*address))) return -1;
  }

  CUlaunchAttribute attributes[2] = {{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION}};
  attributes[0].value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config = {launch->grid[0], launch->grid[1], launch->grid[2], kernel->threads, 1, 1,
                           kernel->shared_bytes, frame->stream, attributes, kernel->pdl};
  if (kernel->in_clusters) {
    attributes[config.numAttrs++] =
        (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {config.gridDimY, 1, 1}};
    config.gridDimX *= config.gridDimY;
    config.gridDimY = 1;
  }
  CUresult result;
  Py_BEGIN_ALLOW_THREADS /* it blocks while the GPU's queue is full */
  result = cuda.launch(&config, kernel->function, pointers, NULL);
  Py_END_ALLOW_THREADS
  return -failed(result);
}

/* launch(slots) */
static PyObject *launch_call(Launch *self, PyObject *args, PyObject *keywords) {
  PyObject *given, *slots;
  Frame frame;
  if (!PyArg_ParseTuple(args, "O", &given) || !(slots = PySequence_Tuple(given))) return NULL;
  open_frame(&frame, PySequence_Fast_ITEMS(slots), PyTuple_GET_SIZE(slots));
  int status = run(self, &frame);
  Py_DECREF(slots);
  return status ? NULL : Py_NewRef(Py_None);
}

/* run_plan(allocators, steps, outputs, args): the slots are the args, then what each allocator gives, of which the
 * first are the outputs. A step is a Launch, or a function of the slots. */
static PyObject *run_plan(PyObject *module, PyObject *const *given, Py_ssize_t given_count) {
  if (given_count != 4 || !PyTuple_Check(given[0]) || !PyTuple_Check(given[1]))
    return PyErr_Format(PyExc_TypeError, "run_plan takes a tuple of allocators, a tuple of steps, a count and args");
  PyObject *allocators = given[0], *steps = given[1], *args = PySequence_Fast(given[3], "args must be a sequence");
  if (!args) return NULL;
  Py_ssize_t first = PySequence_Fast_GET_SIZE(args), count = first + PyTuple_GET_SIZE(allocators);
  Py_ssize_t outputs = PyLong_AsSsize_t(given[2]);
  PyObject *slots = PyTuple_New(count), *result = NULL;
  Frame frame;
  if (!slots || PyErr_Occurred()) goto done;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *slot = i < first ? Py_NewRef(PySequence_Fast_GET_ITEM(args, i))
                               : PyObject_CallNoArgs(PyTuple_GET_ITEM(allocators, i - first));
    if (!slot) goto done;
    PyTuple_SET_ITEM(slots, i, slot);
  }
  open_frame(&frame, PySequence_Fast_ITEMS(slots), count);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(steps); i++) {
    PyObject *step = PyTuple_GET_ITEM(steps, i);
    if (Py_IS_TYPE(step, &LaunchType)) {
      if (run((Launch *)step, &frame)) goto done;
    } else {
      PyObject *returned = PyObject_CallOneArg(step, slots);
      if (!returned) goto done;
      Py_DECREF(returned);
    }
  }
  result = outputs == 1 ? Py_XNewRef(PyTuple_GetItem(slots, first)) : PyTuple_GetSlice(slots, first, first + outputs);
done:
  Py_XDECREF(slots);
  Py_DECREF(args);
  return result;
}

/* Signatures. The structs are those of DLPack 1, through which torch shows a tensor without a Python call. */

typedef struct {
  char *data;
  struct { int32_t device_type, device, rank, dtype; } kind;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct {
  uint32_t major, minor;
  void *others[4];
  int (*view)(void *tensor, DLTensor *out);
} DLPackExchange;

/* False for a tensor that is not of these very types, or that DLPack cannot show. */
static int shows(PyObject *capsule, PyObject *types, PyObject *tensor, DLTensor *view) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(types); i++) {
    if (PyTuple_GET_ITEM(types, i) != (PyObject *)Py_TYPE(tensor)) continue;
    const DLPackExchange *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (api && api->major == 1 && api->view && !api->view(tensor, view)) return 1;
    PyErr_Clear();
  }
  return 0;
}

/* describe(api, types, otherwise, tensor): its device, dtype, alignment, sizes and strides as bytes. A tensor that
 * cannot be shown is left to the function `otherwise`. */
static PyObject *describe(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  if (count != 4 || !PyTuple_Check(given[1])) return PyErr_Format(PyExc_TypeError, "describe takes four arguments");
  DLTensor view;
  if (!shows(given[0], given[1], given[3], &view)) return PyObject_CallOneArg(given[2], given[3]);
  size_t each = view.kind.rank * sizeof *view.shape;
  PyObject *bytes = PyBytes_FromStringAndSize(NULL, sizeof view.kind + 2 * each + 1);
  if (!bytes) return NULL;
  char *end = mempcpy(PyBytes_AS_STRING(bytes), &view.kind, sizeof view.kind);
  if (each) end = mempcpy(mempcpy(end, view.shape, each), view.strides, each);
  *end = ((uintptr_t)view.data + view.byte_offset) % ALIGNMENT;
  return bytes;
}

/* Writes a letter for the value's type, and what else matters of it. Returns the end, or NULL if it is not plain. */
static char *write_kind(char *end, PyObject *capsule, PyObject *types, PyObject *value, int is_exact) {
  DLTensor view;
  if (value == Py_None || PyBool_Check(value)) {
    *end++ = value == Py_None ? 'n' : value == Py_True ? 'T' : 'F';
  } else if (PyLong_CheckExact(value)) {
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow) return NULL;
    *end++ = 'i';
    if (is_exact) return mempcpy(end, &number, sizeof number);
    *end++ = (number == 1) | !(number & 15) << 1 | (number == (int32_t)number) << 2;
  } else if (PyFloat_CheckExact(value)) {
    double number = PyFloat_AS_DOUBLE(value);
    *end++ = 'f';
    if (is_exact) return mempcpy(end, &number, sizeof number);
  } else if (!is_exact && shows(capsule, types, value, &view)) {
    view.kind.rank = ((uintptr_t)view.data + view.byte_offset) % ALIGNMENT == 0; /* in place of the rank */
    *end++ = 't';
    return mempcpy(end, &view.kind, sizeof view.kind);
  } else {
    return NULL;
  }
  return end;
}

/* kinds(api, types, otherwise, loose, arguments): as in specialisation.py. The plain values become bytes. If there
 * are others, a tuple has the bytes and `otherwise(value, is_exact)` of each. */
static PyObject *kinds(PyObject *module, PyObject *const *given, Py_ssize_t count) {
  if (count != 5 || !PyTuple_Check(given[1]) || !PyAnySet_Check(given[3]) || !PyDict_Check(given[4]))
    return PyErr_Format(PyExc_TypeError, "kinds takes five arguments");
  char text[MOST_BYTES], *end = text, *next;
  PyObject *name, *value, *others = NULL, *key = NULL;
  for (Py_ssize_t at = 0; PyDict_Next(given[4], &at, &name, &value);) {
    int is_exact = PySet_Contains(given[3], name) != 1;
    int has_room = end + 1 + sizeof(DLTensor) < text + sizeof text;
    if (has_room && (next = write_kind(end, given[0], given[1], value, is_exact))) {
      end = next;
      continue;
    }
    if (has_room) *end++ = '?';
    PyObject *kind = PyObject_CallFunctionObjArgs(given[2], value, is_exact ? Py_True : Py_False, NULL);
    int is_kept = kind && (others || (others = PyList_New(0))) && !PyList_Append(others, kind);
    Py_XDECREF(kind);
    if (!is_kept) goto done;
  }
  key = PyBytes_FromStringAndSize(text, end - text);
  if (key && others) Py_SETREF(key, PyList_Append(others, key) ? NULL : PyList_AsTuple(others));
done:
  Py_XDECREF(others);
  return key;
}

/* The module */

static PyMethodDef kernel_methods[] = {{"bind", (PyCFunction)kernel_bind, METH_VARARGS},
                                       {"use_clusters", (PyCFunction)kernel_use_clusters, METH_NOARGS},
                                       {NULL}};

static PyTypeObject KernelType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "kgen_launcher.Kernel",
    .tp_basicsize = sizeof(Kernel),
    .tp_new = kernel_new,
    .tp_dealloc = (destructor)kernel_free,
    .tp_methods = kernel_methods,
};

static PyTypeObject LaunchType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "kgen_launcher.Launch",
    .tp_basicsize = sizeof(Launch),
    .tp_itemsize = 1,
    .tp_dealloc = (destructor)launch_free,
    .tp_call = (ternaryfunc)launch_call,
};

static PyMethodDef functions[] = {{"run_plan", (PyCFunction)run_plan, METH_FASTCALL},
                                  {"describe", (PyCFunction)describe, METH_FASTCALL},
                                  {"kinds", (PyCFunction)kinds, METH_FASTCALL},
                                  {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kgen_launcher", NULL, -1, functions};

PyMODINIT_FUNC PyInit_kgen_launcher(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (!driver || !(cuda.launch = dlsym(driver, "cuLaunchKernelEx")) ||
      !(cuda.replace_address = dlsym(driver, "cuTensorMapReplaceAddress")) ||
      !(cuda.set_attribute = dlsym(driver, "cuFuncSetAttribute")) ||
      !(cuda.largest_cluster = dlsym(driver, "cuOccupancyMaxPotentialClusterSize")) ||
      !(cuda.pointer_attribute = dlsym(driver, "cuPointerGetAttribute")) ||
      !(cuda.get_context = dlsym(driver, "cuCtxGetCurrent")) || !(cuda.set_context = dlsym(driver, "cuCtxSetCurrent")) ||
      !(cuda.primary_context = dlsym(driver, "cuDevicePrimaryCtxRetain")) ||
      !(cuda.error_string = dlsym(driver, "cuGetErrorString")))
    return PyErr_Format(PyExc_ImportError, "kgen needs a CUDA 12 driver or later: %s", dlerror());
  if (!(DATA_PTR = PyUnicode_InternFromString("data_ptr")) || PyType_Ready(&LaunchType)) return NULL;
  PyObject *module = PyModule_Create(&definition);
  if (module && PyModule_AddType(module, &KernelType)) Py_CLEAR(module);
  return module;
}
