/* An NVML that shares nothing with the stand-in and has next to no functions, in their oldest versions: two cards of
 * 16 GiB, with PID 1 holding 10 GiB of the first. */
#include <stdio.h>

typedef unsigned long long bytes;

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) {
    *card = index + 1;
    return 0;
}

int nvmlDeviceGetUUID(long card, char *text, unsigned length) {
    snprintf(text, length, "GPU-old-%ld", card - 1);
    return 0;
}

int nvmlDeviceGetMemoryInfo(long card, bytes memory[3]) {
    memory[0] = 16ULL << 30;
    memory[2] = card == 1 ? 10ULL << 30 : 0;
    memory[1] = memory[0] - memory[2];
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses(long card, unsigned *count, bytes *entries) {
    unsigned room = *count;
    *count = card == 1;
    if (room < *count) return 7;
    if (*count) {
        entries[0] = 1;
        entries[1] = 10ULL << 30;
    }
    return 0;
}
