/* Many threads of one process exec at the same moment, again and again. */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static pthread_barrier_t together;

static void *run_true(void *unused) {
    pthread_barrier_wait(&together);
    execl("/usr/bin/true", "true", (char *)NULL);
    return unused;
}

int main(void) {
    for (int round = 0; round < 100; round++) {
        if (fork() == 0) {
            pthread_t thread;
            pthread_barrier_init(&together, NULL, 6);
            for (int made = 0; made < 6; made++)
                pthread_create(&thread, NULL, run_true, NULL);
            sleep(60);
            _exit(1);
        }
        int status;
        if (wait(&status) < 0 || status != 0)
            return 1;
    }
    return 0;
}
