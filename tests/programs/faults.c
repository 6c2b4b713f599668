/* Preloaded to inject faults, which files in the folder $FAULTS switch on.
 *
 *   clock-ahead, clock-behind   the wall clock is an hour out
 *   sync-stalls                 fdatasync makes the file sync-stalled, and waits until sync-stalls is gone
 *   sync-fails                  fdatasync fails as on a full disk
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int open_fault(const char *name, int flags) {
    char path[4096];
    int saved = errno;
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), name);
    int file = open(path, flags | O_CLOEXEC, 0666);
    if (file >= 0) close(file);
    errno = saved;
    return file >= 0;
}

static int is_on(const char *name) { return open_fault(name, O_RDONLY); }

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)
        time->tv_sec += 3600 * (is_on("clock-ahead") - is_on("clock-behind"));
    return result;
}

int fdatasync(int file) {
    if (is_on("sync-fails")) {
        errno = ENOSPC;
        return -1;
    }
    while (is_on("sync-stalls")) {
        open_fault("sync-stalled", O_WRONLY | O_CREAT);
        usleep(5000);
    }
    return syscall(SYS_fdatasync, file);
}
