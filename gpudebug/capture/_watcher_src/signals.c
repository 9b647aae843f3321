/* Sees the signals that end a process, and then lets each do just what it would have done. */

#include "watcher.h"

#include <pthread.h>
#include <signal.h>

enum { SIGNAL_STACK_BYTES = 256 << 10 };

static struct {
    int number, is_fault;
    int is_displaced; /* a later handler took our place, and may pass the signal on to us */
    struct sigaction earlier;
} caught[] = {
    {SIGSEGV, 1}, {SIGBUS, 1}, {SIGFPE, 1}, {SIGILL, 1}, {SIGABRT, 1},
    {SIGTERM},    {SIGHUP},    {SIGQUIT},   {SIGXCPU},
};
enum { CAUGHT_COUNT = sizeof caught / sizeof *caught };

static void (*notify)(int);

static void handle(int number, siginfo_t *info, void *context);

static int is_ours(int number) {
    struct sigaction now;
    return sigaction(number, NULL, &now) == 0 && now.sa_sigaction == handle;
}

static void handle(int number, siginfo_t *info, void *context) {
    int saved_errno = errno, i = 0;
    while (i < CAUGHT_COUNT - 1 && caught[i].number != number) i++;
    struct sigaction earlier = caught[i].earlier;
    /* A later handler of SIGTERM that also calls ours means the process to live. */
    if (!caught[i].is_fault && !is_ours(number)) return;
    notify(number);
    errno = saved_errno;
    if (earlier.sa_handler == SIG_DFL) {
        sigaction(number, &earlier, NULL);
        raise(number);
        return;
    }
    if (earlier.sa_flags & SA_RESETHAND) signal(number, SIG_DFL);
    if (earlier.sa_flags & SA_SIGINFO) earlier.sa_sigaction(number, info, context);
    else earlier.sa_handler(number);
    /* A virtual machine handles faults and runs on. abort() ends the process regardless. */
    if (number != SIGABRT && is_ours(number)) notify(0);
}

void catch_fatal_signals(void (*on_signal)(int)) {
    notify = on_signal;
    for (int i = 0; i < CAUGHT_COUNT; i++) {
        struct sigaction now;
        if (sigaction(caught[i].number, NULL, &now) || now.sa_sigaction == handle) continue;
        int may_chain = caught[i].is_fault && !caught[i].is_displaced && now.sa_handler != SIG_IGN;
        if (now.sa_handler != SIG_DFL && !may_chain) continue;
        caught[i].earlier = now;
        caught[i].is_displaced = 1; /* until it is found in place, and released */
        now.sa_sigaction = handle;
        now.sa_flags = (now.sa_flags & (SA_NODEFER | SA_RESTART)) | SA_SIGINFO | SA_ONSTACK;
        sigaction(caught[i].number, &now, NULL);
    }
}

void release_fatal_signals(void) {
    for (int i = 0; i < CAUGHT_COUNT; i++) {
        if (!is_ours(caught[i].number)) continue;
        sigaction(caught[i].number, &caught[i].earlier, NULL);
        caught[i].is_displaced = 0;
    }
}

static void free_signal_stack(void *memory) {
    stack_t now;
    if (sigaltstack(NULL, &now) == 0 && now.ss_sp == memory) {
        sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
    }
    free(memory);
}

/* After a stack overflow a handler needs a stack of its own. The thread keeps it until it ends. */
void ensure_signal_stack(void) {
    static pthread_key_t key;
    static int has_key;
    stack_t now;
    if (!has_key && !(has_key = pthread_key_create(&key, free_signal_stack) == 0)) return;
    if (sigaltstack(NULL, &now) || !(now.ss_flags & SS_DISABLE)) return;
    void *memory = pthread_getspecific(key);
    if (!memory && !(memory = malloc(SIGNAL_STACK_BYTES))) return;
    pthread_setspecific(key, memory);
    sigaltstack(&(stack_t){.ss_sp = memory, .ss_size = SIGNAL_STACK_BYTES}, NULL);
}
