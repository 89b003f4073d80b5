/* Makes one syscall that a session should not be able to, and exits 0 if it worked. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is(char **argv, const char *name) { return strcmp(argv[1], name) == 0; }

int main(int argc, char **argv) {
    pid_t child = fork();
    if (child == 0) {
        sleep(60);
        return 0;
    }
    char path[64], ring[120] = { 0 };
    snprintf(path, sizeof path, "/proc/%d/mem", child);
    long result = -1;
    if (argc < 2) result = -1;
    else if (is(argv, "userns")) result = unshare(CLONE_NEWUSER);
    else if (is(argv, "ptrace")) result = ptrace(PTRACE_SEIZE, child, 0, 0);
    else if (is(argv, "memory")) result = open(path, O_RDWR);
    else if (is(argv, "io_uring")) result = syscall(SYS_io_uring_setup, 1, ring);
    else if (is(argv, "keyring")) result = syscall(SYS_keyctl, 0, -3, 1);
    kill(child, SIGKILL);
    return result < 0;
}
