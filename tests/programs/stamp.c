/* Prints the monotonic clock in milliseconds: at once or, given a FIFO, once that has been opened and closed. */
#include <fcntl.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

int main(int count, char **words) {
    char byte;
    struct timespec now;
    if (count > 1 && read(open(words[1], O_RDONLY), &byte, 1) < 0) return 1;
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("at %.3f\n", now.tv_sec * 1e3 + now.tv_nsec / 1e6);
}
