// What a kernel needs from threads.cpp, which runs its grid.
#include <stddef.h>

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace on_host {
extern char dynamic_shared[];
extern unsigned lane;

void wait_for_block();
void wait_for_warp();
// Every lane offers its `value`, and gets that of the lane `from`.
void exchange(void *value, size_t size, unsigned from);
unsigned ballot(bool vote);
[[noreturn]] void fail(int cuda_error);
}  // namespace on_host
