/* Allocates and frees, over and over, beside 1,000 blocks that stay.
 *
 *   pairs silent   print the code for an allocation of 1 TiB; then die of SIGSYS if the pairs take any system call
 *   pairs time     print the nanoseconds for a pair, and for five trivial system calls: the best of 20 rounds each
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { TIMES = 200000 };
static int (*allocate)(size_t *, size_t), (*release)(size_t);

static void pair(void) {
    size_t address;
    if (allocate(&address, 1 << 20) || release(address)) _exit(3);
}

static void five_calls(void) {
    for (int i = 0; i < 5; i++) syscall(SYS_getppid);
}

static double nanoseconds(void (*work)(void)) {
    struct timespec from, to;
    clock_gettime(CLOCK_MONOTONIC, &from);
    for (int i = 0; i < TIMES; i++) work();
    clock_gettime(CLOCK_MONOTONIC, &to);
    return ((to.tv_sec - from.tv_sec) * 1e9 + (to.tv_nsec - from.tv_nsec)) / TIMES;
}

int main(int count, char **words) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    size_t address;
    if (count != 2 || !driver) return 5;
    allocate = dlsym(driver, "cuMemAlloc_v2");
    release = dlsym(driver, "cuMemFree_v2");
    for (int i = 0; i < 1000; i++) allocate(&address, 4096);
    pair();

    if (!strcmp(words[1], "silent")) {
        struct sock_filter only_exit[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
            BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
        };
        printf("%d\n", allocate(&address, 1ULL << 40));
        fflush(stdout);
        if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) return 5;
        if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, only_exit})) return 5;
        for (int i = 0; i < TIMES; i++) pair();
        _exit(0);
    }
    double best[2] = {1e9, 1e9};
    for (int round = 0; round < 40; round++) {
        double taken = nanoseconds(round % 2 ? five_calls : pair);
        if (taken < best[round % 2]) best[round % 2] = taken;
    }
    printf("%.0f %.0f\n", best[0], best[1]);
    return 0;
}
