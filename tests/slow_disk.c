// Preloaded into a run. Syncing a checkpoint waits while the file `hold` is in the working directory, and fails for
// lack of space while `full` is.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int file) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/checkpoints/")) {
        while (access("hold", F_OK) == 0) usleep(1000);
        if (access("full", F_OK) == 0) return errno = ENOSPC, -1;
    }
    return syscall(SYS_fsync, file);
}
