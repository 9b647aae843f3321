// Runs a grid block by block. One fiber runs a block's threads in turn, until a thread has to wait
// at a barrier: that one keeps the fiber, and the next thread starts on another.
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <ucontext.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace on_host {
alignas(64) char dynamic_shared[228 << 10];
unsigned lane;

enum { MAX_THREADS = 1024, WARP = 32, ILLEGAL_ADDRESS = 700, DEADLOCK = -1, DIVIDED_BY_ZERO = -2 };

struct Barrier { unsigned members, waiting, round; };
struct Fiber {
    jmp_buf resume;
    bool started;
    Barrier *waits_at;
    unsigned round;
};

static Fiber fibers[MAX_THREADS], *current;
alignas(64) static char stacks[MAX_THREADS][(64 << 10) + 320];  // uneven, to spread over the cache
static jmp_buf scheduler, failure;
static Barrier block, warps[MAX_THREADS / WARP];
static dim3 indices[MAX_THREADS];
static unsigned threads, next_thread, thread;
static void (*body)(void **), **arguments;
static int status;

void fail(int cuda_error) { status = cuda_error, _longjmp(failure, 1); }

static void become(unsigned index) { thread = index, lane = index % WARP, threadIdx = indices[index]; }

// Not swapcontext, which makes a system call each time.
static void yield() { if (!_setjmp(current->resume)) _longjmp(scheduler, 1); }

static void open_if_full(Barrier &barrier) {
    if (barrier.waiting && barrier.waiting == barrier.members) barrier.waiting = 0, barrier.round++;
}

static void wait(Barrier &barrier) {
    unsigned me = thread;
    current->waits_at = &barrier, current->round = barrier.round;
    barrier.waiting++, open_if_full(barrier);
    yield();
    current->waits_at = nullptr;
    become(me);
}

void wait_for_block() { wait(block); }
void wait_for_warp() { wait(warps[thread / WARP]); }

// Rounds alternate between two tables, so a fast lane does not overwrite what a slow one has to read.
static char offers[2][MAX_THREADS / WARP][WARP][16];

void exchange(void *value, size_t size, unsigned from) {
    auto &offered = offers[warps[thread / WARP].round % 2][thread / WARP];
    memcpy(offered[lane], value, size);
    wait_for_warp();
    memcpy(value, offered[from % WARP], size);
}

unsigned ballot(bool vote) {
    static unsigned votes[MAX_THREADS / WARP];
    unsigned &ours = votes[thread / WARP];
    ours = 0, wait_for_warp();
    ours |= unsigned(vote) << lane, wait_for_warp();
    unsigned result = ours;
    wait_for_warp();
    return result;
}

static void run_threads() {
    for (;; yield())
        while (next_thread < threads) {
            become(next_thread++);
            body(arguments);
            Barrier &warp = warps[thread / WARP];
            block.members--, warp.members--;
            open_if_full(block), open_if_full(warp);
        }
}

static void resume(Fiber &fiber) {
    current = &fiber;
    if (_setjmp(scheduler)) return;
    if (current->started) _longjmp(current->resume, 1);
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = stacks[current - fibers], start.uc_stack.ss_size = sizeof stacks[0];
    makecontext(&start, run_threads, 0);
    current->started = true;
    setcontext(&start);
}

static void run_block() {
    block = {threads}, next_thread = 0;
    for (unsigned first = 0; first < threads; first += WARP)
        warps[first / WARP] = {threads - first < WARP ? threads - first : WARP};
    unsigned used = 0;
    while (next_thread < threads) resume(fibers[used++]);
    while (block.members) {
        bool moved = false;
        for (Fiber *fiber = fibers; fiber < fibers + used; fiber++)
            if (fiber->waits_at && fiber->waits_at->round != fiber->round) resume(*fiber), moved = true;
        if (!moved) fail(DEADLOCK);
    }
}

static void run_grid() {
    threads = 0;
    for (unsigned z = 0; z < blockDim.z; z++)
        for (unsigned y = 0; y < blockDim.y; y++)
            for (unsigned x = 0; x < blockDim.x; x++) indices[threads++] = {x, y, z};
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block();
}

// Returns 0, a cudaError_t, DEADLOCK or DIVIDED_BY_ZERO. The caller holds the GIL.
extern "C" int launch(void (*kernel)(void **), const dim3 *shape, void **parameters) {
    body = kernel, gridDim = shape[0], blockDim = shape[1], arguments = parameters, status = 0;
    const int signals[] = {SIGSEGV, SIGBUS, SIGFPE};
    struct sigaction ours = {}, theirs[3];
    ours.sa_flags = SA_NODEFER;  // the handler never returns
    ours.sa_handler = [](int signal) { fail(signal == SIGFPE ? DIVIDED_BY_ZERO : ILLEGAL_ADDRESS); };
    for (int i = 0; i < 3; i++) sigaction(signals[i], &ours, &theirs[i]);
    if (_setjmp(failure)) memset(fibers, 0, sizeof fibers);
    else run_grid();
    for (int i = 0; i < 3; i++) sigaction(signals[i], &theirs[i], nullptr);
    return status;
}
}  // namespace on_host
