/* A stand-in for the CUDA driver of an H100. It runs nothing, and reports each launch to `on_launch`. */
#include <stdint.h>
#include <string.h>

void (*on_launch)(const void *config, void *function, void **parameters);

static __thread void *context;
static intptr_t handles;

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
  if (!context) return 201; /* CUDA_ERROR_INVALID_CONTEXT */
  if (on_launch) on_launch(config, function, parameters);
  return 0;
}

/* The map is the address, and then what else was encoded. */
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t address, const uint64_t *sizes,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  memset(map, 0, 128);
  map[0] = address;
  map[1] = type | swizzle << 8 | fill << 16;
  for (uint32_t i = 0; i < rank; i++) map[2 + i] = sizes[i] << 16 | box[i];
  for (uint32_t i = 0; i + 1 < rank; i++) map[8 + i] = strides[i];
  return 0;
}

int cuTensorMapReplaceAddress(uint64_t *map, uint64_t address) {
  if ((uintptr_t)map % 64 || address % 16) return 1;
  *map = address;
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 16 /* SMs */ ? 132 : attribute == 97 /* shared memory */ ? 232448 : 32;
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) { return *value = attribute ? 0 : 1024, 0; }
int largest_cluster = 16;
int cuOccupancyMaxPotentialClusterSize(int *size, void *function, void *config) { return *size = largest_cluster, 0; }
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t address) { return *value = address, 0; }
int cuGetErrorString(int error, const char **text) { return *text = "the stand-in refuses", 0; }
int cuCtxGetCurrent(void **current) { return *current = context, 0; }
int cuCtxSetCurrent(void *current) { return context = current, 0; }
int cuDevicePrimaryCtxRetain(void **primary, int device) { return *primary = &handles, 0; }
int cuModuleLoadData(intptr_t *module, void *image) { return *module = ++handles, 0; }
int cuModuleGetFunction(intptr_t *function, intptr_t module, char *name) { return *function = module, 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
