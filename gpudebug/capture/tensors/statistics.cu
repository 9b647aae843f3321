// One pass over a device array, and copies that make a stretch of one contiguous.
// Compiled at run time, without headers, for each ELEMENT; kernels.py mirrors the structs.

typedef unsigned long long u64;
typedef long long i64;

#define MAX_AXES 16
#define MAX_WARPS 8

// Blocks merge into a record with atomics. All zeros is the record of no values.
enum { LOW, HIGH, FIRST_NAN, FIRST_INF, NANS, POSINFS, NEGINFS, ZEROS,
       SUM, HUGE_SUM, SQUARES, HUGE_SQUARES, TINY_SQUARES, CHECKSUM, FIELDS };

struct Job {
    const char *data;
    char *out;
    u64 start, stop;  // positions in the walk
    u64 axes;         // innermost first
    struct { u64 length; i64 stride; u64 weight; } axis[MAX_AXES];  // weight: stride of flat index
};

#ifdef __CUDACC__
__device__ inline float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif

// An element type gives its `value()`. `Sum` must hold the squares of 16 bytes of values.
template <class T, class Value, class S> struct Plain {
    typedef S Sum;
    T bits;
    __device__ Value value() const { return bits; }
};
struct Bool {
    typedef int Sum;
    unsigned char bits;
    __device__ int value() const { return bits != 0; }
};
struct Half {
    typedef float Sum;
    unsigned short bits;
    __device__ float value() const { return half_to_float(bits); }
};
struct BFloat {
    typedef double Sum;
    unsigned short bits;
    __device__ float value() const { return __uint_as_float((unsigned)bits << 16); }
};
template <class Part> struct Complex {
    typedef double Sum;
    Part real, imaginary;
    __device__ double value() const {
        double a = real.value(), b = imaginary.value();
        if (a != a || b != b) return a + b;
        return sizeof(Part) < 8 ? sqrt(a * a + b * b) : hypot(a, b);
    }
};
#ifdef BYTE_VALUES
__device__ const unsigned byte_values[256] = {BYTE_VALUES};
struct ByteCoded {
    typedef double Sum;
    unsigned char bits;
    __device__ float value() const { return __uint_as_float(byte_values[bits]); }
};
#endif

typedef ELEMENT Element;
typedef decltype(Element().value()) Value;
const int PER_PACKET = 16 / sizeof(Element);
struct alignas(16) Packet { Element element[PER_PACKET]; };

// An element's part of the checksum, as in _statistics_src/checksum.h.
__device__ inline double weighted(double x, unsigned index) {
    return x - x == 0 ? x * (int)(index * (0x9e3779bau * index + 0x6a09e667u)) : 0;
}
template <class E> __device__ inline double checksum_of(const E &element, unsigned index) {
    return weighted(element.value(), index);
}
template <class Part> __device__ inline double checksum_of(const Complex<Part> &z, unsigned index) {
    return weighted(z.real.value(), index) + weighted(z.imaginary.value(), index + 0x3c6ef373u);
}

// Whether a value is finite and its square can be summed as it is.
__device__ inline bool ordinary(int) { return true; }
__device__ inline bool ordinary(float x) { return fabsf(x) <= 3.4028234663852886e38f; }
__device__ inline bool ordinary(double x) { return fabs(x) < 1e140 && (fabs(x) > 1e-140 || x == 0); }

__device__ inline int greatest(int) { return 0x7fffffff; }
__device__ inline float greatest(float) { return __uint_as_float(0x7f800000); }
__device__ inline double greatest(double) { return greatest(0.0f); }

// Orders doubles as unsigned integers.
__device__ inline u64 key(double x) {
    i64 bits = __double_as_longlong(x);
    return bits < 0 ? ~bits : bits | 1ull << 63;
}

template <bool INDEX> __device__ inline i64 locate(const Job &job, u64 position) {
    i64 found = 0;
#pragma unroll
    for (int i = 0; i < MAX_AXES; i++) {
        i64 step = INDEX ? (i64)job.axis[i].weight : job.axis[i].stride;
        if (i + 1 == job.axes) return found + position * step;
        u64 outer = position / job.axis[i].length;
        found += (position - outer * job.axis[i].length) * step;
        position = outer;
    }
    return found;
}

struct Tally {
    Value low = greatest(Value()), high = -greatest(Value());
    unsigned nans = 0, posinfs = 0, neginfs = 0, zeros = 0;
    u64 first_nan = 0, first_inf = 0;  // inverted, so that the greatest wins
    double sum = 0, huge_sum = 0, squares = 0, huge_squares = 0, tiny_squares = 0, checksum = 0;

    __device__ void add_range(Value x) {
        low = min(low, x);
        high = max(high, x);
        zeros += x == 0;
    }

    __device__ void add(Value x, const Job &job, u64 position) {
        const double SCALE = 4.149515568880993e180;  // 2^600
        double wide = x;
        if (ordinary(x)) {
            add_range(x);
            sum += wide, squares += wide * wide;
        } else if (x != x || x == greatest(x) || x == -greatest(x)) {
            u64 index = ~locate<true>(job, position);
            if (x != x) nans++, first_nan = max(first_nan, index);
            else posinfs += x > 0, neginfs += x < 0, first_inf = max(first_inf, index);
        } else if (fabs(wide) > 1) {
            add_range(x);
            wide *= 1 / SCALE, huge_sum += wide, huge_squares += wide * wide;
        } else {
            add_range(x);
            sum += wide, wide *= SCALE, tiny_squares += wide * wide;
        }
    }

    __device__ void add(const Packet *address, const Job &job, u64 position) {
        Packet packet = *address;
        Value values[PER_PACKET];
        bool all_ordinary = true;
#pragma unroll
        for (int i = 0; i < PER_PACKET; i++) {
            all_ordinary &= ordinary(values[i] = packet.element[i].value());
            checksum += checksum_of(packet.element[i], position + i);
        }
        if (!all_ordinary) {
#pragma unroll 1
            for (int i = 0; i < PER_PACKET; i++) add(address->element[i].value(), job, position + i);
            return;
        }
        Element::Sum packet_sum = 0, packet_squares = 0;
#pragma unroll
        for (int i = 0; i < PER_PACKET; i++) {
            Element::Sum x = values[i];
            add_range(values[i]);
            packet_sum += x, packet_squares += x * x;
        }
        sum += packet_sum, squares += packet_squares;
    }
};

__device__ inline u64 merge(int field, u64 a, u64 b) {
    if (field < NANS) return max(a, b);
    if (field < SUM) return a + b;
    return __double_as_longlong(__longlong_as_double(a) + __longlong_as_double(b));
}

__device__ inline void publish(const Tally &t, u64 *record) {
    __shared__ u64 of_warp[MAX_WARPS][FIELDS];
    u64 mine[FIELDS] = {~key(t.low), key(t.high), t.first_nan, t.first_inf,
                        t.nans, t.posinfs, t.neginfs, t.zeros};
    double sums[] = {t.sum, t.huge_sum, t.squares, t.huge_squares, t.tiny_squares,
                     t.checksum / 2147483648.0};
#pragma unroll
    for (int field = 0; field < FIELDS; field++) {
        u64 value = field < SUM ? mine[field] : __double_as_longlong(sums[field - SUM]);
        for (int distance = warpSize / 2; distance; distance /= 2)
            value = merge(field, value, __shfl_down_sync(~0u, value, distance));
        if (threadIdx.x % warpSize == 0) of_warp[threadIdx.x / warpSize][field] = value;
    }
    __syncthreads();
    for (int field = threadIdx.x; field < FIELDS; field += blockDim.x) {
        u64 value = 0;
        for (int warp = 0; warp < blockDim.x / warpSize; warp++)
            value = merge(field, value, of_warp[warp][field]);
        if (!value) continue;
        if (field < NANS) atomicMax(record + field, value);
        else if (field < SUM) atomicAdd(record + field, value);
        else atomicAdd((double *)record + field, __longlong_as_double(value));
    }
}

extern "C" __global__ void gpudebug_measure(const Job job) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x, threads = (u64)gridDim.x * blockDim.x;
    u64 head = 0, packets = 0;
    Tally tally;
    if (job.axes == 1 && job.axis[0].stride == sizeof(Element) &&
        (u64)job.data % sizeof(Element) == 0) {
        head = min(job.stop, (0 - (u64)job.data) % 16 / sizeof(Element));
        packets = (job.stop - head) / PER_PACKET;
        const Packet *first = (const Packet *)(job.data + head * sizeof(Element));
        for (u64 i = thread; i < packets; i += threads)
            tally.add(first + i, job, head + i * PER_PACKET);
    }
    for (u64 i = thread; i < job.stop - packets * PER_PACKET; i += threads) {
        u64 position = i < head ? i : i + packets * PER_PACKET;
        Element element = *(const Element *)(job.data + locate<false>(job, position));
        tally.add(element.value(), job, position);
        tally.checksum += checksum_of(element, locate<true>(job, position));
    }
    publish(tally, (u64 *)job.out);
}

extern "C" __global__ void gpudebug_gather(const Job job) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x, threads = (u64)gridDim.x * blockDim.x;
    for (u64 i = thread; i < job.stop - job.start; i += threads)
        ((Element *)job.out)[i] = *(const Element *)(job.data + locate<false>(job, job.start + i));
}

// Copies a call's arrays to the first free slot, if its result has more NaN or inf than is usual.
#define MAX_KEPT 4

struct Keep {
    u64 *claims;        // for each slot, the ticket of the call that has it, or 0
    u64 slots, slot_bytes;
    const u64 *record;  // null for an input that is about to be overwritten, which claims nothing
    u64 ticket, usual_nans, usual_infs;
    u64 only_firsts;    // copy just the elements at the result's first NaN and first inf
    u64 count;
    Job job[MAX_KEPT];  // `start` is the size of an element, and `out` lies in the first slot
};

template <class Word>
__device__ inline void copy_words(char *to, const char *from, u64 nbytes) {
    for (u64 at = 0; at < nbytes; at += sizeof(Word)) *(Word *)(to + at) = *(const Word *)(from + at);
}

extern "C" __global__ void gpudebug_keep(const Keep keep) {
    const u64 *record = keep.record;
    if (record && record[NANS] <= keep.usual_nans &&
        record[POSINFS] + record[NEGINFS] <= keep.usual_infs)
        return;
    u64 slot = 0;  // all blocks find the same one, whether or not it has been claimed yet
    for (; slot < keep.slots; slot++) {
        u64 claim = ((volatile u64 *)keep.claims)[slot];
        if (!claim || claim == keep.ticket) break;
    }
    if (slot == keep.slots) return;
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x, threads = (u64)gridDim.x * blockDim.x;
    if (record && !thread) keep.claims[slot] = keep.ticket;
#pragma unroll
    for (int which = 0; which < MAX_KEPT; which++) {
        const Job &job = keep.job[which];
        for (u64 i = thread; which < keep.count && i < job.stop; i += threads) {
            if (keep.only_firsts && !record[FIRST_NAN + i]) continue;
            const char *from = job.data + locate<false>(job, keep.only_firsts ? ~record[FIRST_NAN + i] : i);
            char *to = job.out + slot * keep.slot_bytes + i * job.start;
            if (((u64)from | job.start) % 4 == 0) copy_words<unsigned>(to, from, job.start);
            else copy_words<char>(to, from, job.start);
        }
    }
}
