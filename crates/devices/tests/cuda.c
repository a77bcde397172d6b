// Stands in for libcuda and libnvrtc, with one card, as far as listing it and pinning memory go.
// Defined by the test: DRIVER (12080 for CUDA 12.8), COMPILER (likewise) and CAPABILITY (90 for sm_90).
// With CUDA_FAILURE in the environment, the driver fails to start with that code.
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201 };
enum { HANDLE = 7 };

static int started, context;
static void *current;

int cuInit(unsigned flags) {
    if (getenv("CUDA_FAILURE")) return atoi(getenv("CUDA_FAILURE"));
    started = 1;
    return flags ? INVALID_VALUE : 0;
}
int cuDriverGetVersion(int *version) { *version = DRIVER; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int index) { *device = HANDLE; return index ? INVALID_DEVICE : 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Stand-in");
    return device != HANDLE;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 8ull << 30; return device != HANDLE; }
int cuDevicePrimaryCtxRetain(void **primary, int device) { *primary = &context; return device != HANDLE; }
int cuCtxPushCurrent_v2(void *pushed) { current = pushed; return 0; }
int cuCtxPopCurrent_v2(void **popped) { *popped = current; current = NULL; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? CAPABILITY / 10 : attribute == 76 ? CAPABILITY % 10 : 0;
    return device != HANDLE;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *free = 5ull << 30;
    *total = 8ull << 30;
    return current == &context ? 0 : INVALID_CONTEXT;
}

int cuMemHostAlloc(void **start, size_t bytes, unsigned flags) {
    if (current != &context) return INVALID_CONTEXT;
    *start = malloc(bytes);
    return flags ? INVALID_VALUE : 0;
}
int cuMemFreeHost(void *start) { free(start); return 0; }

int nvrtcVersion(int *major, int *minor) {
    *major = COMPILER / 1000;
    *minor = COMPILER % 1000 / 10;
    return 0;
}
int nvrtcGetNumSupportedArchs(int *count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int *list) { list[0] = 75; list[1] = 90; return 0; }
