/* A libcuda.so.1 that does nothing and makes no system call, so that all there is to measure is the guard. */
typedef unsigned long long word;

int cuCtxGetCurrent(word *context) { return *context = 1, 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuInit(void) { return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuDevicePrimaryCtxRetain(word *context) { return *context = 1, 0; }
int cuMemFree_v2(void) { return 0; }

int cuMemAlloc_v2(word *address) {
    static word last;
    return *address = last += 512, 0;
}
