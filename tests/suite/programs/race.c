/* Runs `touch NAME` many times, while a thread flips NAME between "good" and "evil". */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static union { char text[8]; volatile uint64_t word; } name = { "good" };

static void *flip(void *unused) {
    uint64_t good = name.word, evil;
    memcpy(&evil, "evil\0\0\0", 8);
    for (;;) {
        name.word = evil;
        usleep(20);
        name.word = good;
        usleep(20);
    }
    return unused;
}

int main(int argc, char **argv) {
    pthread_t flipper;
    pthread_create(&flipper, NULL, flip, NULL);
    char *args[] = { "touch", name.text, NULL };
    for (int left = atoi(argv[argc - 1]); left > 0; left--) {
        pid_t child = vfork();
        if (child == 0) {
            execv("/usr/bin/touch", args);
            _exit(1);
        }
        waitpid(child, NULL, 0);
    }
    return 0;
}
