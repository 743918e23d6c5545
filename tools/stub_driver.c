/* A CUDA driver that accepts every kernel and runs none. stub_driver.py builds and loads it. */
#include <stdint.h>

enum { kDevicePointer = 3, kSharedPerBlock = 97 };

int launches;

int cuInit(void) { return 0; }
int cuDeviceGet(int* device) { return *device = 0; }
int cuCtxGetDevice(int* device) { return *device = 0; }
int cuCtxGetCurrent(intptr_t* context) { return *context = 1, 0; }
int cuModuleLoadData(intptr_t* module) { return *module = 1, 0; }
int cuModuleUnload(void) { return 0; }
int cuModuleGetFunction(intptr_t* function) { return *function = 1, 0; }
int cuFuncSetAttribute(void) { return 0; }
int cuFuncSetCacheConfig(void) { return 0; }
int cuLaunchKernelEx(void) { return ++launches, 0; }

/* Attribute 0 is the most threads that a block may have. */
int cuFuncGetAttribute(int* value, int attribute) { return *value = attribute ? 0 : 1024, 0; }

int cuDeviceGetAttribute(int* value, int attribute) {
  return *value = attribute == kSharedPerBlock ? 227 * 1024 : 1, 0;
}

int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t pointer) {
  return *value = pointer, attribute != kDevicePointer;
}
